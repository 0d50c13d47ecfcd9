"""A scaling law with its uncertainty, and what it predicts. This module does not import JAX."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quillax.errors import InputError
from quillax.files import PathLike
from quillax.scaling import isoflop
from quillax.scaling.law import EXPONENTS, Fitter, Law
from quillax.scaling.points import Points, read_points
from quillax.settings import Count, Positive, Setting

BOOTSTRAP_FITS = 1000
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Prediction:
    """The best use of a budget, by the law."""

    flops: float
    parameters: float
    tokens: float
    loss: float
    intervals: dict[str, list[float]]
    size: int | None
    """The nearest `model.size`, if the runs followed that dial."""
    isoflop_parameters: float | None


@dataclass(frozen=True)
class HeldOut:
    """Relative errors on the largest runs, of a law that was fitted without them."""

    runs: int
    mean_error: float
    max_error: float


@dataclass(frozen=True)
class Fit:
    """Intervals are bootstrap percentiles, at 90%."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    intervals: dict[str, list[float]]
    runs: int
    held_out: HeldOut | None
    isoflop: list[isoflop.Curve]
    isoflop_exponent: float | None
    prediction: Prediction | None
    counting: str
    warnings: list[str]


def fit(source: PathLike, predict: float | None = None, bootstrap: int = BOOTSTRAP_FITS) -> Fit:
    """Fit a sweep's folder, or a CSV file with the columns parameters, tokens and loss."""
    predict = Setting("predict", Positive | None, None, "").check(predict)
    count = Setting("bootstrap", Count, None, "").check(bootstrap)
    if not 20 <= count <= 100_000:
        raise InputError(f"bootstrap is {count:,}, but must be from 20 to 100,000.")
    points = read_points(source)
    fitter = Fitter(points.parameters, points.tokens, points.loss)
    return described(points, fitter.law, fitter.resampled(count), predict)


def described(points: Points, law: Law, resampled: list[Law], budget: float | None = None) -> Fit:
    curves, warnings = isoflop.curves(points), list(points.warnings)
    middle = np.exp(np.log([points.parameters, points.tokens]).mean(axis=1))
    for number, (name, values) in enumerate(
        {"size": points.parameters, "tokens": points.tokens}.items()
    ):
        ends = np.tile(middle[:, None], 2)
        ends[number] = values.min(), values.max()
        if -np.diff(np.log(law.loss(*ends))) < 1e-3:
            raise InputError(f"In these runs the loss does not fall with {name}, so no law fits.")
        if not 1.01 * EXPONENTS[0] < law[3 + number] < 0.99 * EXPONENTS[1]:
            warnings.append(
                f"The exponent for {name} is at its limit. Try a wider range of {name}."
            )
    if edges := [f"{curve.flops:.3g}" for curve in curves if curve.is_at_edge]:
        warnings.append(f"At {', '.join(edges)} FLOPs the best size is on the edge of those tried.")
    if budget and budget > 100 * points.flops.max():
        warnings.append(
            f"The budget is {budget / points.flops.max():,.0f} times the largest run's."
        )
    sizes = isoflop.size_law(curves)

    prediction = None
    if budget:
        parameters, tokens, loss = frontier(points, [law], budget)[0]
        prediction = Prediction(
            budget,
            float(parameters),
            float(tokens),
            float(loss),
            _intervals(("parameters", "tokens", "loss"), frontier(points, resampled, budget)),
            points.nearest_size(parameters),
            sizes and sizes[0] * budget ** sizes[1],
        )
    return Fit(
        *law,
        _intervals(Law._fields, np.array(resampled)),
        len(points.loss),
        _held_out(points),
        curves,
        sizes and sizes[1],
        prediction,
        points.counting,
        warnings,
    )


def frontier(points: Points, laws: Sequence[Law], flops: float) -> np.ndarray:
    """Each law's best parameters, tokens and loss at a budget."""
    sizes = np.exp(np.arange(0, max(1, np.log(flops / 6)), 0.005))
    tokens = points.tokens_for(flops, sizes)
    losses = (law.loss(sizes, tokens) for law in laws)
    return np.array([(sizes[at := each.argmin()], tokens[at], each[at]) for each in losses])


def _intervals(names: Sequence[str], samples: np.ndarray) -> dict[str, list[float]]:
    return dict(zip(names, np.percentile(samples, [5, 95], axis=0).T.tolist(), strict=True))


def _held_out(points: Points) -> HeldOut | None:
    """None if the rest cannot determine a law. Runs of one budget stay together."""
    threshold = np.quantile(points.flops, 1 - HELD_OUT_SHARE, method="higher")
    large = points.flops >= threshold / isoflop.SAME_BUDGET
    columns = np.array([points.parameters, points.tokens, points.loss])
    with contextlib.suppress(InputError):
        law = Fitter(*columns[:, ~large]).law
        errors = np.abs(law.loss(*columns[:2, large]) / points.loss[large] - 1)
        return HeldOut(int(large.sum()), float(errors.mean()), float(errors.max()))
    return None
