"""One optimizer step, as a pure function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jax.tree_util import DictKey, KeyPath
from jaxtyping import Array, ArrayLike

from quillax import sharding
from quillax.batch import UNSCORED, Batch
from quillax.config import Config, OptimizerConfig
from quillax.model import Aux, Params, Transformer, initial_params
from quillax.model.weights import Weight, abstract_params, map_weights, replace_leaves
from quillax.sharding import AnyMesh
from quillax.train.metric_names import AUX_LOSS, STATISTIC
from quillax.train.objectives import CROSS_ENTROPY, Loss, Objective
from quillax.train.optimizer import make_optimizer, trainable
from quillax.train.schedule import learning_rate

type Metrics = dict[str, Array]


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState
    skipped: Array
    """How many steps were left out because their gradient was not finite."""


class StepInputs(NamedTuple):
    """What differs between steps and runs is an argument, so that they share one program."""

    learning_rate: ArrayLike
    weight_decay: ArrayLike
    key: ArrayLike

    @classmethod
    def at(cls, config: Config, step: int, steps: int) -> "StepInputs":
        rate = learning_rate(config.optimizer, step, steps)
        key = key_data(config.train.seed, step)
        return cls(np.float32(rate), np.float32(config.optimizer.weight_decay), key)


class StepMetrics(NamedTuple):
    loss: Array
    gradient_norm: Array
    skipped: Array
    """The count of skipped steps so far."""
    custom: Metrics
    """The objective's metrics, and the parts' auxiliary losses and statistics."""


def key_data(seed: int, step: int = 0) -> np.ndarray:
    """A random key as two uint32s, made on the host. That of step 0 initializes the weights."""
    return np.random.SeedSequence(seed, spawn_key=[step]).generate_state(2)


def train_step(
    model: Transformer,
    config: OptimizerConfig,
    state: TrainState,
    batch: Batch,
    inputs: StepInputs,
    objective: Objective = CROSS_ENTROPY,
) -> tuple[TrainState, StepMetrics]:
    """Update the trainable parameters, unless the loss or its gradient is not finite.

    `batch` has shape [micro-batches, rows, sequence].
    """
    params = trainable(model, config, state.params)
    loss, gradients, custom = loss_and_gradients(
        model, state.params, batch, inputs.key, params, objective
    )
    optimizer = make_optimizer(model, config, inputs.learning_rate, inputs.weight_decay)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, params, value=loss)
    updated = TrainState(optax.apply_updates(params, updates), optimizer_state, state.skipped)

    norm = optax.tree.norm(gradients)
    unchanged = TrainState(params, state.optimizer, state.skipped + 1)
    both_are_finite = jnp.isfinite(loss + norm)  # A NaN or infinity in either reaches the sum.
    chosen = optax.tree.where(both_are_finite, updated, unchanged)
    state = chosen._replace(params=replace_leaves(state.params, chosen.params))
    return state, StepMetrics(loss, norm, state.skipped, custom)


def loss_and_gradients(
    model: Transformer,
    params: Params,
    batch: Batch,
    key: ArrayLike,
    trainable_params: Params | None = None,
    objective: Objective = CROSS_ENTROPY,
) -> tuple[Array, Params, Metrics]:
    """Gradient accumulation: the objective's mean over all the micro-batches, and its gradient.

    The gradient also includes the parts' auxiliary losses, averaged over the rows. It is with
    respect to `trainable_params`, or else to all of `params`.
    """
    trainable_params = trainable_params or params
    micro_batch_count, rows, _ = batch.targets.shape
    micro_batches = batch, jnp.arange(micro_batch_count * rows).reshape(micro_batch_count, rows)

    @functools.partial(jax.jit, inline=True)  # It is used twice, but traced once.
    def evaluate(trained: Params, micro_batch: Batch, row_numbers: Array) -> tuple[Loss, Aux]:
        all_params = replace_leaves(params, trained)
        keys = _dropout_keys(key, row_numbers) if model.config.dropout else None
        hidden, aux = model.forward_with_aux(all_params, micro_batch.tokens, keys)
        return Loss(*objective(model, all_params, micro_batch, hidden)), aux

    # A first pass finds the mean's denominator. If that is a count of targets, the compiler drops
    # the model from this pass.
    denominators = jax.lax.map(
        lambda each: evaluate(trainable_params, *each)[0].weight, micro_batches
    )
    denominator = jnp.where(denominators.any(), denominators.sum(), 1)
    total_rows = jnp.maximum(1, _is_scored(batch).sum())

    def contribution(trained: Params, micro_batch: Batch, row_numbers: Array) -> tuple[Array, Any]:
        """What a micro-batch adds to the quantity that is minimised, and to those logged."""
        loss, aux = evaluate(trained, micro_batch, row_numbers)
        loss = jax.tree.map(lambda total: total / denominator, loss)

        def share_of_mean(row_means: Array) -> Array:
            return jnp.sum(row_means * _is_scored(micro_batch)) / total_rows  # Masks padding rows.

        aux = jax.tree.map(share_of_mean, aux)
        return loss.sum + sum(aux.losses.values()), (loss.sum, _named_metrics(loss, aux))

    def accumulate(total: Params, micro_batch: tuple[Batch, Array]) -> tuple[Params, Any]:
        gradients, values = jax.grad(contribution, has_aux=True)(trainable_params, *micro_batch)
        return optax.tree.add(total, gradients), values

    zeros = optax.tree.zeros_like(trainable_params)
    gradients, values = jax.lax.scan(accumulate, zeros, micro_batches)
    loss, metrics = jax.tree.map(jnp.sum, values)
    return loss, gradients, metrics


def _is_scored(batch: Batch) -> Array:
    """Whether each row has a scored target. One with none only pads the batch."""
    return jnp.any(batch.targets != UNSCORED, axis=-1)


def _named_metrics(loss: Loss, aux: Aux) -> Metrics:
    metrics = {name: jnp.asarray(value) for name, value in loss.metrics.items()}
    metrics |= {AUX_LOSS + name: value for name, value in aux.losses.items()}
    return metrics | {STATISTIC + name: value for name, value in aux.statistics.items()}


def _dropout_keys(key: ArrayLike, row_numbers: Array) -> Array:
    """A row's key depends on its place in the whole batch, however that is split."""
    return jax.vmap(jax.random.fold_in, (None, 0))(random_key(key), row_numbers)


def initial_state(model: Transformer, config: OptimizerConfig, key: ArrayLike) -> TrainState:
    return state_from(model, config, initial_params(model, random_key(key)))


def state_from(model: Transformer, config: OptimizerConfig, params: Params) -> TrainState:
    optimizer = make_optimizer(model, config, learning_rate=0.0, weight_decay=0.0)
    return TrainState(params, optimizer.init(trainable(model, config, params)), jnp.int32(0))


def state_shardings(model: Transformer, config: OptimizerConfig) -> TrainState:
    assert model.kernels.mesh is not None
    state = abstract_state(model, config, model.kernels.mesh)
    return jax.tree.map(lambda leaf: leaf.sharding, state)


def abstract_state(model: Transformer, config: OptimizerConfig, mesh: AnyMesh) -> TrainState:
    """The state's shapes and shardings."""
    weights = flatten_dict(map_weights(lambda weight: weight, model))

    def place(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        leaf_sharding = sharding.named(mesh, *_state_axes(path, leaf.shape, weights))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf_sharding)

    params = abstract_params(model, mesh)
    state = jax.eval_shape(functools.partial(state_from, model, config), params)
    return jax.tree.map_with_path(place, state)


def _state_axes(
    path: KeyPath, shape: tuple[int, ...], weights: dict[tuple[str, ...], Weight]
) -> tuple[str | None, ...]:
    """An array whose path ends in a weight's is sharded like it, if their last axes agree.

    Any other, such as a step count or Adafactor's row and column factors, is replicated.
    """
    names = tuple(entry.key for entry in path if isinstance(entry, DictKey))
    suffixes = (names[start:] for start in range(len(names)))
    weight = next((weights[suffix] for suffix in suffixes if suffix in weights), None)
    if weight is None or not shape or shape != weight.shape[-len(shape) :]:
        return ()
    return weight.axes[-len(shape) :]


def random_key(data: ArrayLike) -> Array:
    return jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")
