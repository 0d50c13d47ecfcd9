"""Trying a plug-in objective on a few random rows, before it trains."""

import functools

import jax
import numpy as np

from quillax.batch import UNSCORED, Batch, Tokens
from quillax.config import Config
from quillax.errors import InputError, QuillaxError
from quillax.model import Kernels, Transformer
from quillax.model.weights import Weight, map_weights
from quillax.train.metric_names import check_custom_name
from quillax.train.objectives import Hidden, Loss, Objective, PluginObjective, objective_for

ROWS, LENGTH = 3, 8
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 1e-5


def check_objective(config: Config, model: Transformer) -> None:
    """Refuse one whose result would depend on how a batch is split into micro-batches."""
    objective = objective_for(config.train)
    if not isinstance(objective, PluginObjective):
        return
    owner = f"The objective {objective.path}"
    model = model.clone(kernels=Kernels(), remat="none")
    batch, hidden = _random_rows(model)
    try:
        program = jax.jit(functools.partial(_whole_and_by_row, objective, model))
        whole, by_row = jax.device_get(program(batch, hidden))
    except QuillaxError:
        raise
    except Exception as error:
        raise InputError(
            f"{owner} failed when called as objective(model, params, batch, hidden): "
            f"{type(error).__name__}: {error}"
        ) from error

    for name in whole.metrics:
        check_custom_name(name, owner)
    results = {"sum": (whole.sum, by_row.sum), "weight": (whole.weight, by_row.weight)}
    for name in whole.metrics:
        results[f"metric {name}"] = whole.metrics[name], by_row.metrics[name]
    for name, (together, apart) in results.items():
        if not np.isfinite([together, *apart]).all():
            raise InputError(
                f"{owner} gave a {name} that is not finite, on random rows. One had no scored "
                "target, as the rows that pad a batch do, so check for a division by zero."
            )
        if abs(together - apart.sum()) > RELATIVE_TOLERANCE * abs(apart).sum() + ABSOLUTE_TOLERANCE:
            raise InputError(
                f"{owner} must return sums over rows, not means, or gradient accumulation would "
                f"change the result. Its {name} is {together:.4g} for {ROWS} rows together, but "
                f"adds up to {apart.sum():.4g} for one row at a time."
            )
        if apart[-1] != 0:
            raise InputError(
                f"{owner} must ignore a row whose targets are all UNSCORED, since such rows pad a "
                f"batch. Its {name} for one is {apart[-1]:.4g}."
            )


def _random_rows(model: Transformer) -> tuple[Batch, Hidden]:
    """The rows differ in how many tokens they score, and the last scores none."""
    rng, shape = np.random.default_rng(0), (ROWS, min(LENGTH, model.config.context))
    ids, targets = rng.integers(model.vocab_size, size=(2, *shape), dtype=np.int32)
    targets[0, : shape[1] // 2] = UNSCORED
    targets[-1] = UNSCORED
    positions, segments = np.indices(shape, np.int32)[1], np.zeros(shape, np.int32)
    tokens = Tokens(ids, positions, segments)
    if model.config.has_source:
        tokens = tokens._replace(source=tokens)
    hidden = rng.standard_normal((*shape, model.config.width), np.float32)
    return Batch(tokens, targets), jax.numpy.asarray(hidden)


def _whole_and_by_row(
    objective: Objective, model: Transformer, batch: Batch, hidden: Hidden
) -> tuple[Loss, Loss]:
    def draw(weight: Weight) -> jax.Array:
        return jax.random.normal(jax.random.key(0), weight.shape) * weight.shape[-1] ** -0.5

    params = map_weights(draw, model)  # The compiler drops those that the objective does not read.

    def loss(rows: tuple[Batch, Hidden]) -> Loss:
        return objective(model, params, *rows)

    single_rows = jax.tree.map(lambda x: x[:, None], (batch, hidden))
    return loss((batch, hidden)), jax.lax.map(loss, single_rows)
