"""One optimizer step, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike

from quillax import sharding
from quillax.batch import UNSCORED, Batch
from quillax.config import Config, OptimizerConfig
from quillax.model import Params, Transformer, initial_params
from quillax.model.weights import abstract_params, overlaid
from quillax.sharding import AnyMesh
from quillax.train.optimizer import make_optimizer, trainable
from quillax.train.schedule import learning_rate


class TrainState(NamedTuple):
    params: Params
    optimizer: Any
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


def key_data(seed: int, step: int = 0) -> np.ndarray:
    return np.random.SeedSequence(seed, spawn_key=[step]).generate_state(2)


def train_step(
    model: Transformer,
    config: OptimizerConfig,
    state: TrainState,
    batch: Batch,
    inputs: StepInputs,
    smoothing: float = 0.0,
) -> tuple[TrainState, StepMetrics]:
    """`batch` has shape [micro-batches, rows, sequence]."""
    moving = trainable(model, config, state.params)
    loss, gradients = loss_and_gradients(model, state.params, batch, inputs.key, moving, smoothing)
    optimizer = make_optimizer(model, config, inputs.learning_rate, inputs.weight_decay)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, moving)
    stepped = TrainState(optax.apply_updates(moving, updates), optimizer_state, state.skipped)

    norm = optax.tree.norm(gradients)
    unchanged = TrainState(moving, state.optimizer, state.skipped + 1)
    kept = optax.tree.where(jnp.isfinite(loss + norm), stepped, unchanged)
    state = kept._replace(params=overlaid(state.params, kept.params))
    return state, StepMetrics(loss, norm, state.skipped)


def loss_and_gradients(
    model: Transformer,
    params: Params,
    batch: Batch,
    key: ArrayLike,
    moving: Params | None = None,
    smoothing: float = 0.0,
) -> tuple[Array, Params]:
    """The mean loss over every scored token of all the micro-batches, and its gradient.

    The gradient is for `moving`, some of the parameters, or else for all.
    """
    moving = moving or params
    count, rows, _ = batch.targets.shape
    weight = jnp.maximum(1, jnp.sum(batch.targets != UNSCORED))

    def share_of_loss(moving: Params, micro_batch: Batch, examples: Array) -> Array:
        keys = None
        if model.config.dropout:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(random_key(key), examples)
        return model.loss(overlaid(params, moving), micro_batch, keys, smoothing)[0] / weight

    def add(total: Any, each: tuple[Batch, Array]) -> tuple[Any, None]:
        return optax.tree.add(total, jax.value_and_grad(share_of_loss)(moving, *each)), None

    zeros = jnp.zeros(()), optax.tree.zeros_like(moving)
    return jax.lax.scan(add, zeros, (batch, jnp.arange(count * rows).reshape(count, rows)))[0]


def initial_state(model: Transformer, config: OptimizerConfig, key: ArrayLike) -> TrainState:
    return state_from(model, config, initial_params(model, random_key(key)))


def state_from(model: Transformer, config: OptimizerConfig, params: Params) -> TrainState:
    moving = trainable(model, config, params)
    return TrainState(params, make_optimizer(model, config, 0, 0).init(moving), jnp.int32(0))


def state_shardings(model: Transformer, config: OptimizerConfig) -> TrainState:
    assert model.kernels.mesh is not None
    state = abstract_state(model, config, model.kernels.mesh)
    return jax.tree.map(lambda leaf: leaf.sharding, state)


def abstract_state(model: Transformer, config: OptimizerConfig, mesh: AnyMesh) -> TrainState:
    """The state's shapes and shardings. Optimizer state lies where its parameter does."""
    params = abstract_params(model, mesh)
    placed = {path: leaf.sharding for path, leaf in jax.tree.leaves_with_path(params)}

    def place(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
        ends = (path[start:] for start in range(len(path)))
        where = next((placed[end] for end in ends if end in placed), sharding.named(mesh))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

    return jax.tree.map_with_path(
        place, jax.eval_shape(lambda p: state_from(model, config, p), params)
    )


def random_key(data: ArrayLike) -> Array:
    return jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")
