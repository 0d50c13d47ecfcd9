"""Validation losses that can be compared: on the same text, with one weighting and in one unit."""

import collections
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from upath import UPath

from quillax.common.console import log
from quillax.scaling.runs import Summary, read_runs

Row = Mapping[str, Any]


@dataclass(frozen=True)
class RunScore:
    """How one run's rows of metrics become a loss that others' can be compared with."""

    metric: str
    sources: list[str]
    """What the run was validated on, in the order of its metrics."""
    weights: dict[str, float]
    """The sources that count, and their shares."""
    objective: str
    """Empty unless the runs' architectures, and so what they predict, differ."""
    last_row: Row

    @property
    def basis(self) -> str:
        """Losses can be compared if their runs agree on this."""
        sources = " + ".join(sorted(self.weights))
        return f"{sources} ({self.objective})" if self.objective else sources

    @property
    def loss(self) -> float | None:
        return self.loss_in(self.last_row)

    def by_source(self, row: Row) -> dict[str, float | None]:
        if len(self.sources) == 1:
            return {self.sources[0]: row.get(self.metric)}
        losses = (row.get(f"{self.metric}_by_source") or {}).values()
        return dict(zip(self.sources, losses, strict=False))

    def loss_in(self, row: Row) -> float | None:
        losses, total = self.by_source(row), 0.0
        for source, weight in self.weights.items():
            if (loss := losses.get(source)) is None:
                return None
            total += weight * loss
        return total


@dataclass(frozen=True)
class Scores:
    by_run: dict[str, RunScore]
    metric: str
    notes: list[str]
    """How these differ from the losses that the runs reported. Empty if they do not."""

    @functools.cached_property
    def mixed_sources(self) -> list[str]:
        """Those of the runs that had several."""
        mixtures = (score.sources for score in self.by_run.values() if len(score.sources) > 1)
        return list(dict.fromkeys(source for sources in mixtures for source in sources))

    @property
    def bases(self) -> list[str]:
        return sorted({score.basis for score in self.by_run.values()})

    def rank(self, run: Summary) -> tuple[str, float]:
        """Sorts the runs of each basis together, best first."""
        score = self.by_run[run.name]
        return score.basis, float("inf") if score.loss is None else score.loss


def comparable_scores(runs: Sequence[Summary]) -> Scores:
    """Runs that agree on their sources' weights keep them. Otherwise each source counts equally."""
    has_one_tokenizer = len({run.tokenizer for run in runs}) == 1
    metric = "val_loss" if has_one_tokenizer else "val_bits_per_byte"
    last_rows, names = [_last_row(run) for run in runs], _Names(runs)
    shares = [names.shares(run, row, metric) for run, row in zip(runs, last_rows, strict=True)]
    shared = set.intersection(*map(set, shares))
    counted = [frozenset(shared or own) for own in shares]
    has_one_objective = len({run.config.model.architecture for run in runs}) == 1

    mixtures = collections.defaultdict(set)
    for own, sources in zip(shares, counted, strict=True):
        mixtures[sources].add(frozenset(own.items()))
    by_run, is_reweighted = {}, False
    for run, row, own, sources in zip(runs, last_rows, shares, counted, strict=True):
        is_agreed = len(mixtures[sources]) == 1
        weights = own if is_agreed else dict.fromkeys(sorted(sources), 1 / len(sources))
        objective = "" if has_one_objective else run.config.model.architecture
        by_run[run.name] = RunScore(metric, list(own), weights, objective, row)
        is_reweighted |= not is_agreed

    notes = []
    if is_reweighted:
        notes.append(
            "These runs mix their sources differently, so each loss is the plain mean over the "
            "sources that they share."
        )
    if len({score.basis for score in by_run.values()}) > 1:
        notes.append(
            "These runs were not all scored on the same text and objective, so each is compared "
            "only with those that were. Give them one --data.validation file to compare them all."
        )
    if not has_one_tokenizer:
        notes.append("These runs have different tokenizers, so losses are in bits a byte.")
    return Scores(by_run, metric, notes)


def with_comparable_losses(rows: list[dict[str, Any]], folder: UPath) -> list[dict[str, Any]]:
    """A sweep's rows. If its cells mix their sources differently, they get one weighting."""
    runs = read_runs(
        [folder / row["name"] for row in rows if row["status"] == "finished"] or folder
    )
    if len({tuple(run.config.data.shares) for run in runs}) == 1:
        return rows
    scores = comparable_scores(runs)
    for note in scores.notes:
        log.warning(note)
    losses = {name: score.loss for name, score in scores.by_run.items()}
    own = {"val_loss": None, "val_bits_per_byte": None}
    return [row | own | {scores.metric: losses.get(row["name"])} for row in rows]


def _last_row(run: Summary) -> Row:
    """The result, with its loss on each source, which only the metrics have."""
    if not run.result:
        return {}
    rows = run.folder.metric_rows() if len(run.config.data.weights) > 1 else []
    last: dict[str, Any] = next(
        (row for row in reversed(rows) if row.get("step") == run.result.step), {}
    )
    return last | {key: getattr(run.result, key) for key in ("val_loss", "val_bits_per_byte")}


class _Names:
    """One name for each held-out text, even if it has moved or has been tokenized in two ways."""

    def __init__(self, runs: Sequence[Summary]) -> None:
        data = [run.config.data for run in runs]
        paths = [path for each in data for path in (*each.paths, *each.locations("validation"))]
        is_local = paths and all(map(os.path.isabs, paths))
        self._folder = os.path.commonpath(map(os.path.dirname, paths)) if is_local else ""
        self._fractions = {each.validation for each in data if not isinstance(each.validation, str)}
        self._by_content: dict[tuple[str, float | None], str] = {}
        self._contents: dict[tuple[str, str, int], str] = {}

    def shares(self, run: Summary, last_row: Row, metric: str) -> dict[str, float]:
        """Each of the run's held-out texts, and its weight in the loss that the run reported."""
        data, history = run.config.data, run.history
        if isinstance(data.validation, str):
            fingerprint = history.data_fingerprint.rpartition(" ")[2]
            return {self._name(run, self._short(data.validation), fingerprint, None): 1.0}

        paths, shares = [*map(self._short, data.paths)], [round(x, 12) for x in data.shares]
        fingerprints = history.source_fingerprints
        validation_fingerprints = history.data_fingerprint.split()[len(fingerprints) :]
        if len(validation_fingerprints) == len(
            fingerprints
        ):  # Each source came with held-out text of its own.
            fingerprints = [*map(" ".join, zip(fingerprints, validation_fingerprints, strict=True))]
        by_source = last_row.get(f"{metric}_by_source") or {}
        has_each = len(by_source) == len(shares) or not run.result
        if len(shares) > 1 and has_each and len(fingerprints) == len(shares):
            sources = zip(paths, fingerprints, shares, strict=True)
            return {
                self._name(run, path, fingerprint, data.validation): weight
                for path, fingerprint, weight in sources
            }
        if len(shares) > 1:  # Only the whole mixture's loss is known.
            label = " + ".join(f"{x:.3g} {path}" for x, path in zip(shares, paths, strict=True))
            fingerprint = f"{history.data_fingerprint} {shares}"
        else:
            label = ", ".join(paths[:1]) + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
            fingerprint = " ".join(fingerprints) or history.data_fingerprint
        return {self._name(run, label, fingerprint, data.validation): 1.0}

    def _name(self, run: Summary, label: str, fingerprint: str, fraction: float | None) -> str:
        if fraction is not None and len(self._fractions) > 1:
            label = f"{fraction:g} of {label}"
        if (fingerprint, fraction) not in self._by_content:
            # The tokenizer changes a text's fingerprint, and so does the length of chats' rows.
            encoding = label, run.tokenizer, run.config.row_length
            if self._contents.setdefault(encoding, fingerprint) != fingerprint:
                label = f"{label}, as {run.name} read it"
            self._by_content[fingerprint, fraction] = label
        return self._by_content[fingerprint, fraction]

    def _short(self, path: str) -> str:
        return path.removeprefix(self._folder).lstrip("/") if self._folder else path
