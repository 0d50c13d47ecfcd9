"""Runs grouped by the settings in which they differ, and paired by seed."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from quillax.console import log
from quillax.files import PathLike
from quillax.scaling.runs import Summary, differing, read_runs

CONFIDENCE = 0.9


def compare(locations: PathLike | Sequence[PathLike]) -> list[dict[str, Any]]:
    """A row for each group, best first. Intervals are Student's, at 90%, over seeds."""
    return compared(read_runs(locations))


def compared(runs: Sequence[Summary]) -> list[dict[str, Any]]:
    keys = [key for key in differing(runs) if key != "train.seed"]
    # Losses a token cannot be compared across vocabularies.
    metric = "val_loss" if len({run.tokenizer for run in runs}) == 1 else "val_bits_per_byte"
    if len({(run.history.data_fingerprint, run.config.data.validation) for run in runs}) > len(
        {run.tokenizer for run in runs}
    ):
        log.warning("These runs had different data, so they may not be scored on the same text.")

    groups = collections.defaultdict(list)
    for run in runs:
        settings, origin = run.settings, run.history.origin
        start = origin.run if origin and not origin.is_branch else None
        groups[(*(settings[key] for key in keys), start)].append(run)
    scores = {values: _by_seed(members, metric) for values, members in groups.items()}
    order = sorted(groups, key=lambda values: np.mean([*scores[values].values()] or [np.inf]))
    names, best = (
        [*keys, "from"][: len(keys) + (len({v[-1] for v in groups}) > 1)],
        scores[order[0]],
    )

    rows = []
    for values in order:
        own, statuses = scores[values], [run.status for run in groups[values]]
        gaps = [own[seed] - best[seed] for seed in own if seed in best and own is not best]
        rows.append(
            dict(zip(names, values, strict=False))
            | {"n": len(own)}
            | {status: statuses.count(status) for status in ("diverged", "unfinished")}
            | _estimate(list(own.values()), metric, "low", "high")
            | {"pairs": len(gaps)}
            | _estimate(gaps, "difference", "difference_low", "difference_high")
        )
    return rows


def _by_seed(runs: Sequence[Summary], metric: str) -> dict[int, float]:
    """Runs with the same seed are one piece of evidence."""
    found = collections.defaultdict(list)
    for run in runs:
        if (value := getattr(run.result, metric, None)) is not None:
            found[run.config.train.seed].append(value)
    return {seed: float(np.mean(values)) for seed, values in found.items()}


def _estimate(values: list[float], *names: str) -> dict[str, float | None]:
    from scipy.special import stdtrit

    mean, count = float(np.mean(values)) if values else None, len(values)
    if mean is None or count == 1:
        return dict(zip(names, (mean, None, None), strict=True))
    reach = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.std(values, ddof=1) / count**0.5)
    return dict(zip(names, (mean, mean - reach, mean + reach), strict=True))
