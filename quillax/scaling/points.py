"""The runs that a law is fitted to, from a sweep or a CSV file."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quillax.common.files import PathLike, as_path, reading
from quillax.errors import InputError
from quillax.scaling.dial import SizeCost, dialled_sizes, matmul_parameters
from quillax.scaling.runs import Summary, differing, read_runs
from quillax.scaling.scoring import comparable_scores
from quillax.scaling.spreadsheets import read_columns

MAX_POINTS = 5_000

# What may differ among the runs of one law.
_SCALED = (
    "model.layers model.width model.heads model.kv-heads model.head-dim model.mlp-ratio "
    "train.steps train.tokens train.epochs train.flops train.batch-size train.seed optimizer.warmup"
)


@dataclass(frozen=True)
class Points:
    parameters: np.ndarray
    tokens: np.ndarray
    loss: np.ndarray
    flops: np.ndarray
    counting: str
    warnings: list[str]
    sizes: list[SizeCost] = field(default_factory=list)
    """What `model.size` can give, if the runs' shapes came from that setting."""

    def trend(self, values: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Extrapolate one value per run to other sizes, by a power law in the parameters."""
        line = np.polyfit(np.log(self.parameters), np.log(values), 1)
        return np.exp(np.polyval(line, np.log(parameters)))

    def tokens_for(self, flops: float, parameters: np.ndarray) -> np.ndarray:
        """The tokens that a budget buys at each size: 6N FLOPs each, plus attention's."""
        attention = self.flops / self.tokens - 6 * self.parameters
        is_counted = bool(np.all(attention > 1e-6 * self.parameters))
        return flops / (6 * parameters + (self.trend(attention, parameters) if is_counted else 0))


def read_points(source: PathLike) -> Points:
    with reading(source):
        if as_path(source).is_dir():
            return points_of(read_runs(source))
    parameters, tokens, loss = table = read_columns(source, ("parameters", "tokens", "loss"))
    if len(loss) > MAX_POINTS:
        raise InputError(f"There are {len(loss):,} runs, and the limit is {MAX_POINTS:,}.")
    copies = len(loss) - np.unique(table, axis=1).shape[1]
    warnings = []
    if copies:
        warnings.append(f"{copies:,} rows repeat others, which makes the intervals too narrow.")
    counting = "N and D are as the file gives them, and FLOPs are 6ND."
    return Points(parameters, tokens, loss, 6 * parameters * tokens, counting, warnings)


def points_of(runs: Sequence[Summary]) -> Points:
    scored = [run for run in runs if run.result and run.result.val_loss]
    if not scored:
        raise InputError("No run has finished with a validation loss, so there is nothing to fit.")
    if len({(run.history.data_fingerprint, run.config.data.validation) for run in scored}) > 1:
        raise InputError("These runs had different data or tokenizers, so no one law covers them.")
    scores = comparable_scores(scored)
    if len(scores.bases) > 1:
        raise InputError(f"No one law covers losses on {' and on '.join(scores.bases[:2])}.")
    if any(map(_has_frozen_matrices, scored)):
        raise InputError(
            "These runs froze some of their matrices, and the law is for trained ones."
        )
    warnings = list(scores.notes)
    if left := [run for run in runs if not (run.result and run.result.val_loss)]:
        names = ", ".join(f"{run.name} ({run.status})" for run in left[:5])
        warnings.append(f"{len(left):,} runs have no validation loss and are left out: {names}.")
    if others := [key for key in differing(scored) if key not in _SCALED.split()]:
        warnings.append(f"The runs also differ in {', '.join(others)}, which the law ignores.")
    epochs = [
        max(row.get("epochs_by_source", {"": 0}).values())
        for run in scored
        for row in run.folder.metric_rows()[-1:]
    ]
    if repeated := sum(each > 1.05 for each in epochs):
        warnings.append(
            f"{repeated:,} runs repeated their data, up to {max(epochs):.3g} times. The law "
            "assumes fresh tokens."
        )

    tokenizer_size = scored[0].folder.read().tokenizer.vocab_size
    parameters, tokens, flops = np.array([_costs(run, tokenizer_size) for run in scored]).T
    loss = np.array([scores.by_run[run.name].loss for run in scored], float)
    counting = (
        "N counts the weights in matmuls: the head, but not the input embedding. FLOPs are "
        "6ND plus attention's."
    )
    # Other sizes can be counted only if these runs are what the same arithmetic says they are.
    models, lengths = [run.config.model for run in scored], {r.config.row_length for r in scored}
    counted = [matmul_parameters(model, tokenizer_size) for model in models]
    is_countable = len(lengths) == 1 and np.allclose(counted, parameters, rtol=1e-4)
    sizes = dialled_sizes(models, tokenizer_size, lengths.pop()) if is_countable else []
    return Points(parameters, tokens, loss, flops, counting, warnings, sizes)


def _has_frozen_matrices(run: Summary) -> bool:
    model, optimizer = run.config.model, run.config.optimizer
    return bool(model.lora_rank) or (optimizer.freeze_embeddings and model.tie_embeddings)


def _costs(run: Summary, tokenizer_size: int) -> tuple[float, float, float]:
    """Parameters in matmuls, tokens and FLOPs. The recorded FLOPs cover a plug-in's block too."""
    result, model = run.result, run.config.model
    assert result
    attention = model.attention_flops(run.config.row_length)
    if model.heads * model.resolved_head_dim != model.width and model.has_stock_layers:
        # Older results counted attention by the width.
        parameters = matmul_parameters(model, tokenizer_size)
        return parameters, result.tokens, result.tokens * (6.0 * parameters + attention)
    return round((result.flops / result.tokens - attention) / 6), result.tokens, result.flops
