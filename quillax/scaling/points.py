"""The runs that a law is fitted to, from a sweep or a CSV file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quillax.errors import InputError
from quillax.files import PathLike, as_path, reading
from quillax.scaling.runs import Summary, differing, read_runs
from quillax.scaling.spreadsheets import read_columns
from quillax.sizes import LADDER, shape_for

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
    sizes: list[int] | None = None
    """Each run's `model.size`, if they all follow that dial."""

    def nearest_size(self, parameters: float) -> int | None:
        def bulk(size: int) -> int:
            return shape_for(size)["layers"] * size**2

        if self.sizes is None:
            return None
        wanted = self.trend(np.array([*map(bulk, self.sizes)]), np.array(parameters))
        return min(LADDER, key=lambda size: abs(np.log(bulk(size) / wanted)))

    def trend(self, values: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """What these would be at other sizes, by a power law through the runs."""
        line = np.polyfit(np.log(self.parameters), np.log(values), 1)
        return np.exp(np.polyval(line, np.log(parameters)))

    def tokens_for(self, flops: float, parameters: np.ndarray) -> np.ndarray:
        """What is not 6N a token, which is attention, grows more slowly than N."""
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
    warnings = [f"{copies:,} rows repeat others, which makes the intervals too narrow."] * (
        copies > 0
    )
    counting = "N and D are as the file gives them, and FLOPs are 6ND."
    return Points(parameters, tokens, loss, 6 * parameters * tokens, counting, warnings)


def points_of(runs: Sequence[Summary]) -> Points:
    scored = [run for run in runs if run.result and run.result.val_loss]
    if not scored:
        raise InputError("No run has finished with a validation loss, so there is nothing to fit.")
    if len({(run.history.data_fingerprint, run.config.data.validation) for run in scored}) > 1:
        raise InputError("These runs had different data or tokenizers, so no one law covers them.")
    warnings = []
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

    def row(run: Summary) -> tuple[float, ...]:
        result, model = run.result, run.config.model
        assert result and result.val_loss
        multiplied = (
            result.flops / result.tokens / 6 - model.layers * model.width * run.config.row_length
        )
        return round(multiplied), result.tokens, result.val_loss, result.flops

    parameters, tokens, loss, flops = np.array([*map(row, scored)]).T
    counting = (
        "N counts the weights in matrix products: the head, but not the input embedding. FLOPs are "
        "D x 6 x (N + layers x width x context), which includes causal attention."
    )
    shapes = [(run.config.model.width, run.config.model.layers) for run in scored]
    is_dialled = all(not w % 8 and shape_for(w)["layers"] == layers for w, layers in shapes)
    sizes = [width for width, _ in shapes] if is_dialled else None
    return Points(parameters, tokens, loss, flops, counting, warnings, sizes)
