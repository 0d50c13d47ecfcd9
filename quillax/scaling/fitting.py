"""A scaling law with its uncertainty, and what it predicts. This module does not import JAX."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quillax.common.files import PathLike
from quillax.config.settings import Count, Positive, Setting
from quillax.errors import InputError
from quillax.scaling import isoflop
from quillax.scaling.law import EXPONENTS, Fitter, Law
from quillax.scaling.points import Points, read_points

BOOTSTRAP_FITS = 1000
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Prediction:
    """The best use of a budget, by the law. If a `size` is named, the figures are that size's."""

    flops: float
    parameters: float
    tokens: float
    loss: float
    intervals: dict[str, list[float]]
    size: int | None
    """The best `model.size`, if the runs' shapes came from that setting."""
    isoflop_parameters: float | None
    optimal_parameters: float
    """Where the law has its minimum, whether or not any size is there."""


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
    warnings += _check_exponents(points, law)
    if edges := [f"{curve.flops:.3g}" for curve in curves if curve.is_at_edge]:
        warnings.append(f"At {', '.join(edges)} FLOPs the best size is on the edge of those tried.")
    if budget and budget > 100 * points.flops.max():
        warnings.append(
            f"The budget is {budget / points.flops.max():,.0f} times the largest run's."
        )
    sizes = isoflop.size_law(curves)

    prediction = _prediction(points, law, resampled, budget, sizes) if budget else None
    if prediction and prediction.optimal_parameters < points.parameters.min() / 2:
        warnings.append(
            f"At this budget the law's minimum is at {prediction.optimal_parameters:,.0f} "
            f"parameters, and the smallest run has {points.parameters.min():,.0f}."
        )
    return Fit(
        *law,
        _intervals(Law._fields, np.array(resampled)),
        len(points.loss),
        _held_out(points),
        curves,
        sizes[1] if sizes else None,
        prediction,
        points.counting,
        warnings,
    )


def _check_exponents(points: Points, law: Law) -> list[str]:
    """Refuse a law that is flat in size or in tokens, and warn of an exponent at its bound."""
    # Each variable goes over its range while the other stays at its geometric mean.
    mean_size, mean_tokens = np.exp(np.log([points.parameters, points.tokens]).mean(axis=1))
    variables = [
        ("size", law.alpha, law.loss(points.parameters, mean_tokens)),
        ("tokens", law.beta, law.loss(mean_size, points.tokens)),
    ]
    lowest, highest = EXPONENTS
    warnings = []
    for name, exponent, losses in variables:
        if np.log(losses.max() / losses.min()) < 1e-3:
            raise InputError(f"In these runs the loss does not fall with {name}, so no law fits.")
        if not 1.01 * lowest < exponent < 0.99 * highest:
            warnings.append(
                f"The exponent for {name} is at its limit. Try a wider range of {name}."
            )
    return warnings


def _prediction(
    points: Points,
    law: Law,
    resampled: list[Law],
    flops: float,
    size_law: tuple[float, float] | None,
) -> Prediction:
    laws, size = [law, *resampled], None
    optima = frontier(points, laws, flops)
    choices = optima
    if points.sizes:
        widths, parameters, costs = np.array(points.sizes, float).T
        choices = _best_of(parameters, flops / costs, laws)
        size = int(widths[parameters == choices[0, 0]][0])
        # The interval of the loss is that of this size, whichever size each law prefers.
        choices[:, 2] = [each.loss(*choices[0, :2]) for each in laws]
    best_parameters, tokens, loss = choices[0].tolist()
    return Prediction(
        flops,
        best_parameters,
        tokens,
        loss,
        _intervals(("parameters", "tokens", "loss"), choices[1:]),
        size,
        size_law[0] * flops ** size_law[1] if size_law else None,
        float(optima[0, 0]),
    )


def frontier(points: Points, laws: Sequence[Law], flops: float) -> np.ndarray:
    """Each law's best parameters, tokens and loss at a budget."""
    parameters = np.exp(np.arange(0, max(1, np.log(flops / 6)), 0.005))
    return _best_of(parameters, points.tokens_for(flops, parameters), laws)


def _best_of(parameters: np.ndarray, tokens: np.ndarray, laws: Sequence[Law]) -> np.ndarray:
    """For each law, the parameters, tokens and loss of the best of these candidates."""
    rows = []
    for law in laws:
        losses = law.loss(parameters, tokens)
        best = losses.argmin()
        rows.append((parameters[best], tokens[best], losses[best]))
    return np.array(rows)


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
