"""What each figure shows, as data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from quillax.scaling import isoflop
from quillax.scaling.fitting import frontier
from quillax.scaling.law import Law
from quillax.scaling.points import Points
from quillax.scaling.runs import Summary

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


def curves(runs: Sequence[Summary]) -> list[Figure]:
    figures = {
        "loss": Figure("loss", "Training loss", "tokens", "nats a token", log_y=True),
        "val_loss": Figure("validation", "Validation loss", "tokens", "nats a token"),
        "tokens_per_second": Figure("throughput", "Throughput", "tokens", "tokens a second"),
    }
    for run in runs:
        rows = run.folder.metric_rows()
        for key, figure in figures.items():
            pairs = np.array([(row.get("tokens"), row.get(key)) for row in rows], float).reshape(
                -1, 2
            )
            if len(pairs := pairs[np.isfinite(pairs).all(axis=1)]):
                # Means over stretches that are equally long on the logarithmic axis.
                edges = np.unique(np.geomspace(1, len(pairs), MAX_CURVE_POINTS).round().astype(int))
                parts = np.split(pairs, edges[:-1])
                x, y = np.array([part.mean(axis=0) for part in parts]).T
                figure.series.append(Series(run.name, "line" if len(x) > 1 else "points", x, y))
    return [figure for figure in figures.values() if figure.series]


def by_context(runs: Sequence[Summary]) -> list[Figure]:
    figure = Figure("contexts", "Validation loss by context", "context", "nats a token")
    for run in runs:
        losses = (run.result and run.result.val_loss_by_context) or {}
        if pairs := sorted(pair for pair in losses.items() if pair[1] is not None):
            x, y = np.array(pairs).T
            figure.series.extend(Series(run.name, kind, x, y) for kind in ("line", "points"))
    return [figure] if figure.series else []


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
