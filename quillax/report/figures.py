"""What each figure shows, as data."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from quillax.scaling import isoflop
from quillax.scaling.custom_metrics import custom_names
from quillax.scaling.fitting import frontier
from quillax.scaling.law import Law
from quillax.scaling.points import Points
from quillax.scaling.runs import Summary
from quillax.scaling.scoring import Scores

MAX_CURVE_POINTS = 100
BEYOND_LARGEST = 10


@dataclass(frozen=True)
class Series:
    """Those with the same label share a colour. A band lies between `y` and `y_high`."""

    label: str
    kind: Literal["line", "points", "minimum", "band"]
    x: Any
    y: Any
    y_high: Any = None


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    x_label: str
    y_label: str
    series: list[Series] = field(default_factory=list)
    log_y: bool = False

    def rows(self) -> Iterator[dict[str, Any]]:
        for each in self.series:
            highs = [None] * len(each.x) if each.y_high is None else map(float, each.y_high)
            for x, y, high in zip(each.x, each.y, highs, strict=True):
                values = {self.x_label: float(x), self.y_label: float(y), "upper": high}
                yield {"series": each.label, "kind": each.kind} | values


def curves(runs: Sequence[Summary], scores: Scores) -> list[Figure]:
    """Validation curves share a figure only if they can be compared."""
    unit = "nats a token" if scores.metric == "val_loss" else "bits a byte"
    corpora = {(run.history.data_fingerprint, *run.config.data.shares) for run in runs}
    title = "Training loss" if len(corpora) == 1 else "Training loss, each on its own tokens"
    training = Figure("loss", title, "tokens", "nats a token", log_y=True)
    throughput = Figure("throughput", "Throughput", "tokens", "tokens a second")
    validation = {
        basis: Figure(f"validation-{number}", f"Validation loss on {basis}", "tokens", unit)
        for number, basis in enumerate(scores.bases, 1)
    }
    if len(validation) == 1:
        validation = {scores.bases[0]: Figure("validation", "Validation loss", "tokens", unit)}

    custom: dict[str, Figure] = {}
    for run in runs:
        rows, score = run.folder.metric_rows(), scores.by_run[run.name]
        tokens, names = [row.get("tokens") for row in rows], custom_names(rows)
        for name in names:  # A metric's own name may not suit a file, or may be a CSV column's.
            custom.setdefault(name, Figure(f"metric-{len(custom) + 1}", name, "tokens", "value"))
        for figure, values in [
            (training, [row.get("loss") for row in rows]),
            (validation[score.basis], [score.loss_in(row) for row in rows]),
            (throughput, [row.get("tokens_per_second") for row in rows]),
            *((custom[name], [row.get(name) for row in rows]) for name in names),
        ]:
            figure.series.extend(_averaged(run.name, np.array([tokens, values], float).T))
    figures = training, *validation.values(), *custom.values(), throughput
    return [figure for figure in figures if figure.series]


def _averaged(label: str, pairs: np.ndarray) -> Iterator[Series]:
    """The finite (x, y) pairs, averaged in bins of equal width on the logarithmic axis."""
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if len(pairs):
        edges = np.unique(np.geomspace(1, len(pairs), MAX_CURVE_POINTS).round().astype(int))
        x, y = np.array([part.mean(axis=0) for part in np.split(pairs, edges[:-1])]).T
        yield Series(label, "line" if len(x) > 1 else "points", x, y)


def by_context(runs: Sequence[Summary]) -> list[Figure]:
    """A run records these only for its own mixture, so each mixture has a figure."""
    groups = collections.defaultdict(list)
    for run in runs:
        data, architecture = run.config.data, run.config.model.architecture
        mixture = run.history.data_fingerprint, data.validation, architecture, *data.shares
        groups[mixture].append(run)
    found = [series for members in groups.values() if (series := _by_context(members))]
    names = ["contexts", *(f"contexts-{number}" for number in range(2, len(found) + 1))]
    return [
        Figure(name, "Validation loss by context", "context", "nats a token", series)
        for name, series in zip(names, found, strict=False)
    ]


def _by_context(runs: Sequence[Summary]) -> list[Series]:
    series: list[Series] = []
    for run in runs:
        losses = (run.result and run.result.val_loss_by_context) or {}
        if pairs := sorted(pair for pair in losses.items() if pair[1] is not None):
            x, y = np.array(pairs).T
            series.extend(Series(run.name, kind, x, y) for kind in ("line", "points"))
    return series


def parabolas(points: Points) -> list[Figure]:
    figure = Figure("isoflop", "IsoFLOP curves", "parameters", "validation loss")
    for curve in isoflop.curves(points):
        label, sizes = f"{curve.flops:.2g} FLOPs", points.parameters[curve.runs]
        smooth = np.geomspace(sizes.min(), sizes.max(), 50)
        figure.series.append(
            Series(label, "line", smooth, np.polyval(curve.parabola, np.log(smooth)))
        )
        figure.series.append(Series(label, "points", sizes, points.loss[curve.runs]))
        if not curve.is_at_edge:
            figure.series.append(Series(label, "minimum", [curve.parameters], [curve.loss]))
    return [figure] if figure.series else []


def frontier_figure(points: Points, law: Law, resampled: Sequence[Law]) -> Figure:
    budgets = np.geomspace(points.flops.min(), BEYOND_LARGEST * points.flops.max(), 16)
    losses = np.array([frontier(points, [law, *resampled], each)[:, 2] for each in budgets]).T
    label = "best by the law, with its 90% band"
    series = [
        Series(label, "line", budgets, losses[0]),
        Series(label, "band", budgets, *np.percentile(losses[1:], [5, 95], axis=0)),
        Series("runs", "points", points.flops, points.loss),
    ]
    return Figure("frontier", "Compute frontier", "FLOPs", "validation loss", series)
