"""L = E + A / N^alpha + B / D^beta, fitted as in Hoffmann et al. 2022: by Huber loss on log L."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from quillax.common.console import progress
from quillax.errors import InputError

HUBER_DELTA = 1e-3
EXPONENTS = (0.01, 3.0)
FEWEST_POINTS = 6


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta


def check_determined(parameters: np.ndarray, tokens: np.ndarray) -> None:
    logs = np.log([parameters, tokens])
    rounded = np.round(logs / 0.02)  # Values within about 2% count as one.
    points, sizes, budgets = (len(np.unique(each, axis=0)) for each in (rounded.T, *rounded))
    if points < FEWEST_POINTS or min(sizes, budgets) < 3:
        raise InputError(
            f"A fit needs {FEWEST_POINTS} different runs, with 3 sizes and 3 numbers of tokens. "
            f"There are {points}, with {sizes} and {budgets}."
        )
    # The smaller singular value is the runs' spread off one line in log-log space.
    _, off_line = np.linalg.svd(logs - logs.mean(axis=1, keepdims=True), compute_uv=False)
    if off_line < 0.03 * len(tokens) ** 0.5:
        raise InputError(
            "In these runs the size decides the tokens, as with one budget or one ratio, so their "
            "effects cannot be told apart. Add runs off that line."
        )


class Fitter:
    """Works on centred logarithms, where the five constants are better conditioned."""

    def __init__(self, parameters: np.ndarray, tokens: np.ndarray, loss: np.ndarray) -> None:
        check_determined(parameters, tokens)
        logs = np.log([parameters, tokens, loss])
        self._centre = logs.mean(axis=1)
        self._logs = logs - self._centre[:, None]
        starts = []
        for irreducible, alpha, beta in itertools.product(
            (0.05, 0.5, 0.85), (0.2, 0.8), (0.2, 0.8)
        ):
            log_scale = np.log((1 - irreducible) / 2)  # The two terms share the rest of the loss.
            starts.append([irreducible, log_scale, log_scale, alpha, beta])
        with _one_thread():
            fits = [self._solve(start, self._logs) for start in starts]
        self._best = min(fits, key=lambda result: result.fun).x

    @property
    def law(self) -> Law:
        return self._law(self._best)

    def resampled(self, count: int) -> list[Law]:
        """Bootstrap: laws fitted to runs drawn with replacement."""
        runs = self._logs.shape[1]
        rng = np.random.default_rng(0)
        laws: list[Law] = []
        with _one_thread(), progress("fitting", count) as report:
            for _ in range(count):
                drawn = self._logs[:, rng.integers(runs, size=runs)]
                laws.append(self._law(self._solve(self._best, drawn).x))
                report(len(laws))
        return laws

    def _solve(self, start: Any, logs: np.ndarray) -> Any:
        from scipy.optimize import minimize

        # With the default tolerances it stops early, and intervals come out far too narrow.
        options = {"ftol": 1e-13, "gtol": 1e-9, "maxiter": 2000, "maxcor": 20}
        bounds = [(0, None), (-30, 10), (-30, 10), EXPONENTS, EXPONENTS]
        return minimize(
            _huber, start, (logs,), "L-BFGS-B", jac=True, bounds=bounds, options=options
        )

    def _law(self, x: np.ndarray) -> Law:
        scales = np.exp(x[1:3] + x[3:] * self._centre[:2] + self._centre[2])
        return Law(float(x[0] * np.exp(self._centre[2])), *scales.tolist(), *x[3:].tolist())


def _one_thread() -> threadpool_limits:
    """On arrays this small, BLAS's threads only wait for each other: for minutes on busy cores."""
    import scipy.optimize  # noqa: F401  Only a library that is already loaded can be limited.

    return threadpool_limits(1, "blas")


def _huber(x: np.ndarray, logs: np.ndarray) -> tuple[float, np.ndarray]:
    """The summed Huber loss divided by its delta, and its gradient.

    `x` is (E, log A, log B, alpha, beta), and `logs` holds the runs' log N, log D and log L.
    """
    terms = np.exp(x[1:3, None] - x[3:, None] * logs[:2])
    predicted = x[0] + terms[0] + terms[1]
    residual = np.log(predicted) - logs[2]
    clipped = residual.clip(-HUBER_DELTA, HUBER_DELTA)
    d_predicted = clipped / (HUBER_DELTA * predicted)  # The gradient with respect to `predicted`.
    gradient = np.concatenate(
        [[d_predicted.sum()], terms @ d_predicted, -(terms * logs[:2]) @ d_predicted]
    )
    return clipped @ (residual - clipped / 2) / HUBER_DELTA, gradient
