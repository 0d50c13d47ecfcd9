"""Runs grouped by the settings in which they differ, and paired by seed."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from quillax.common.console import log
from quillax.common.files import SWEEP_MARKER, PathLike
from quillax.scaling.custom_metrics import final_values
from quillax.scaling.runs import Summary, differing, read_runs
from quillax.scaling.scoring import Scores, comparable_scores

CONFIDENCE = 0.9


def compare(locations: PathLike | Sequence[PathLike]) -> list[dict[str, Any]]:
    """A row for each group, best first. Intervals are Student's, at 90%, over seeds."""
    runs = read_runs(locations)
    scores = comparable_scores(runs)
    for note in scores.notes:
        log.warning(note)
    return compared(runs, scores)


def compared(runs: Sequence[Summary], scores: Scores) -> list[dict[str, Any]]:
    """Groups that were scored on different text are ranked apart."""
    keys = [key for key in differing(runs) if key != "train.seed"]
    starts = {run.name: _start(run) for run in runs}
    has_one_start, has_one_basis = len(set(starts.values())) == 1, len(scores.bases) == 1

    groups, labels = collections.defaultdict(list), {}
    for run in runs:
        settings, basis = run.settings, scores.by_run[run.name].basis
        label = {key: settings[key] for key in keys}
        if not has_one_start:
            label["from"] = starts[run.name]
        if not has_one_basis:
            label["scored_on"] = basis
        group = basis, run.tokenizer, *label.values()
        groups[group].append(run)
        labels[group] = label
    losses = {
        group: _by_seed(members, [scores.by_run[run.name].loss for run in members])
        for group, members in groups.items()
    }
    order = sorted(groups, key=lambda group: (group[0], _mean(losses[group]) or np.inf))

    rows = []
    best_by_basis: dict[str, dict[int, float]] = {}
    for group in order:
        own, statuses = losses[group], [run.status for run in groups[group]]
        best = best_by_basis.setdefault(group[0], own)
        differences = [own[seed] - best[seed] for seed in own if seed in best and own is not best]
        rows.append(
            labels[group]
            | {"n": len(own)}
            | {status: statuses.count(status) for status in ("diverged", "unfinished")}
            | _estimate(list(own.values()), scores.metric, "low", "high")
            | _source_columns(groups[group], scores)
            | {"pairs": len(differences)}
            | _estimate(differences, "difference", "difference_low", "difference_high")
        )
    return _with_custom_metrics(rows, [groups[group] for group in order])


def _with_custom_metrics(
    rows: list[dict[str, Any]], groups: Sequence[Sequence[Summary]]
) -> list[dict[str, Any]]:
    """Add a column for each: its last value, averaged over the group's seeds."""
    finals = {run.name: final_values(run) for runs in groups for run in runs}
    for name in dict.fromkeys(name for values in finals.values() for name in values):
        column = f"metrics[{name}]" if name in rows[0] else name
        for row, runs in zip(rows, groups, strict=True):
            row[column] = _mean(_by_seed(runs, [finals[run.name].get(name) for run in runs]))
    return rows


def _start(run: Summary) -> str | None:
    """The weights that a run started from. A sweep's cooldown equals a run from scratch."""
    origin = run.history.origin
    if not origin or (origin.is_branch and (run.folder.path.parent / SWEEP_MARKER).exists()):
        return None
    return f"{origin.run}@{origin.step}" if origin.step else origin.run


def _source_columns(runs: Sequence[Summary], scores: Scores) -> dict[str, float | None]:
    """The mean loss on each source, if any run is of a mixture."""
    own = [scores.by_run[run.name] for run in runs]
    losses = [score.by_source(score.last_row) for score in own]
    return {
        f"{scores.metric}[{source}]": _mean(_by_seed(runs, [each.get(source) for each in losses]))
        for source in scores.mixed_sources
    }


def _by_seed(runs: Sequence[Summary], losses: Sequence[float | None]) -> dict[int, float]:
    """The mean loss for each seed, since runs with the same seed are not independent."""
    found = collections.defaultdict(list)
    for run, loss in zip(runs, losses, strict=True):
        if loss is not None:
            found[run.config.train.seed].append(loss)
    return {seed: float(np.mean(values)) for seed, values in found.items()}


def _mean(by_seed: dict[int, float]) -> float | None:
    return float(np.mean([*by_seed.values()])) if by_seed else None


def _estimate(values: list[float], *names: str) -> dict[str, float | None]:
    """The mean and the ends of its Student's t interval, under these three names."""
    from scipy.special import stdtrit

    mean, count = float(np.mean(values)) if values else None, len(values)
    if mean is None or count == 1:
        return dict(zip(names, (mean, None, None), strict=True))
    margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.std(values, ddof=1) / count**0.5)
    return dict(zip(names, (mean, mean - margin, mean + margin), strict=True))
