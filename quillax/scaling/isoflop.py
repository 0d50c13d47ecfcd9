"""The IsoFLOP method: a parabola in log size for each budget, and a law through the minima."""

from dataclasses import dataclass

import numpy as np

from quillax.scaling.points import Points

SAME_BUDGET = 1.1


@dataclass(frozen=True)
class Curve:
    """`parameters` and `loss` are the minimum's; at an edge, the best run's."""

    flops: float
    runs: list[int]
    parabola: list[float]
    """Coefficients in the logarithm of the parameters, highest power first."""
    parameters: float
    loss: float
    is_at_edge: bool


def curves(points: Points) -> list[Curve]:
    """One for each budget that was tried at three sizes or more."""
    order = np.argsort(points.flops)
    ordered, found = points.flops[order], []
    for runs in np.split(order, 1 + np.flatnonzero(ordered[1:] > SAME_BUDGET * ordered[:-1])):
        flops, sizes, loss = points.flops[runs], np.log(points.parameters[runs]), points.loss[runs]
        if flops.max() > SAME_BUDGET**2 * flops.min() or len(np.unique(sizes.round(2))) < 3:
            continue
        parabola, best = np.polyfit(sizes, loss, 2), loss.argmin()
        vertex = -parabola[1] / (2 * parabola[0]) if parabola[0] > 0 else np.inf
        is_inside = all(sizes.min() < each < sizes.max() for each in (vertex, sizes[best]))
        size, lowest = (
            (vertex, np.polyval(parabola, vertex)) if is_inside else (sizes[best], loss[best])
        )
        minimum = float(np.exp(size)), float(lowest), not is_inside
        found.append(Curve(float(np.median(flops)), runs.tolist(), parabola.tolist(), *minimum))
    return found


def size_law(found: list[Curve]) -> tuple[float, float] | None:
    """k and a, where the best size is k FLOPs^a. It needs two minima inside their grids."""
    inside = [(curve.flops, curve.parameters) for curve in found if not curve.is_at_edge]
    if len(inside) < 2:
        return None
    flops, sizes = np.log(inside).T
    exponent, intercept = np.polyfit(flops, sizes, 1)
    return float(np.exp(intercept)), float(exponent)
