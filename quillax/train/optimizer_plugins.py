"""Optimizers from other packages: one of optax's by its name, or a function that builds one."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from quillax.common import plugins
from quillax.config import OptimizerConfig
from quillax.errors import InputError
from quillax.model import Params, Transformer
from quillax.model.weights import Weight, map_weights

type Optimizer = optax.GradientTransformationExtraArgs

# For those of optax's optimizers that take them. `key` seeds any noise.
_OPTIONS = {"weight_decay": 0.0, "key": 0}


def plugin_optimizer(
    model: Transformer, config: OptimizerConfig, learning_rate: ArrayLike, weight_decay: ArrayLike
) -> Optimizer:
    make = plugins.imported(config.name)
    if config.name.startswith(("optax:", "optax.")):
        optimizer = _from_optax(make, model, config, learning_rate, weight_decay)
    else:
        optimizer = make(model, config, learning_rate, weight_decay)
    return _with_storable_state(optax.with_extra_args_support(optimizer))


def per_layer(optimizer: optax.GradientTransformation, model: Transformer) -> Optimizer:
    """Show an optimizer each layer's weights as arrays of their own, and not stacked.

    That matters to any rule that reads a whole array, such as LAMB's norms or Adafactor's factors.
    """
    inner = optax.with_extra_args_support(optimizer)

    def unstack(weight: Weight, value: Array) -> Array | list[Array]:
        return list(jnp.unstack(value)) if "layers" in weight.axes else value

    def stack(weight: Weight, value: Any) -> Array:
        return jnp.stack(value) if "layers" in weight.axes else value

    def init(params: Any) -> optax.OptState:
        return inner.init(map_weights(unstack, model, params))

    def update(gradients: Any, state: optax.OptState, params: Any = None, **extra: Any) -> Any:
        gradients, params = (map_weights(unstack, model, tree) for tree in (gradients, params))
        updates, state = inner.update(gradients, state, params, **extra)
        return map_weights(stack, model, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _from_optax(
    make: Callable[..., optax.GradientTransformation],
    model: Transformer,
    config: OptimizerConfig,
    learning_rate: ArrayLike,
    weight_decay: ArrayLike,
) -> Optimizer:
    """With optax's defaults and one rate for all weights. Clipping and weight decay are ours."""
    arguments = list(inspect.signature(make).parameters)
    if not arguments or not arguments[0].endswith("learning_rate"):
        raise InputError(
            f"{config.name} is not a whole optimizer: its first argument is not a learning rate. "
            "Build on it in a function of your own, and name that."
        )
    options = {name: value for name, value in _OPTIONS.items() if name in arguments}

    def decayed(weight: Weight, update: Array, value: Array) -> Array:
        return update - learning_rate * weight_decay * value if weight.is_matrix else update

    def decay(updates: Params, params: Params) -> Params:
        return map_weights(decayed, model, updates, params)

    return optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        per_layer(make(learning_rate, **options), model),
        optax.stateless(decay),
    )


def _with_storable_state(optimizer: Optimizer) -> Optimizer:
    """A checkpoint can hold neither a random key nor an empty array, so the state holds neither."""

    def is_key(leaf: Any) -> bool:
        return jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)

    def stored(leaf: Array) -> Array:
        if is_key(leaf):
            return jax.random.key_data(leaf)
        return leaf if jnp.size(leaf) else jnp.zeros((), leaf.dtype)

    def restored(leaf: Array, like: jax.ShapeDtypeStruct) -> Array:
        if is_key(like):
            return jax.random.wrap_key_data(leaf, dtype=like.dtype)
        return leaf if like.size else jnp.zeros_like(like)

    def init(params: Any) -> optax.OptState:
        return jax.tree.map(stored, optimizer.init(params))

    def update(gradients: Any, state: optax.OptState, params: Any = None, **extra: Any) -> Any:
        state = jax.tree.map(restored, state, jax.eval_shape(optimizer.init, params))
        updates, state = optimizer.update(gradients, state, params, **extra)
        return updates, jax.tree.map(stored, state)

    return optax.GradientTransformationExtraArgs(init, update)
