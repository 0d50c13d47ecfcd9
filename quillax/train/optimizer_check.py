"""Tracing a plug-in optimizer before it trains. Nothing is allocated or compiled."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from quillax.common import plugins
from quillax.config import OptimizerConfig
from quillax.errors import InputError, QuillaxError
from quillax.model import Params, Transformer
from quillax.model.weights import map_weights
from quillax.train.optimizer import make_optimizer, trainable

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


def check_optimizer(config: OptimizerConfig, model: Transformer) -> None:
    """Refuse one that the step cannot run, or would run wrongly in silence."""
    if not plugins.is_import_path(config.name):
        return
    shapes = map_weights(lambda weight: jax.ShapeDtypeStruct(weight.shape, jnp.float32), model)
    params = trainable(model, config, shapes)

    # Only shapes matter, so `rate` also stands in for the weight decay and the loss, and `params`
    # for the gradients.
    def init(rate: Array, params: Params) -> optax.OptState:
        return make_optimizer(model, config, rate, rate).init(params)

    def update(rate: Array, params: Params, state: optax.OptState) -> PyTree:
        return make_optimizer(model, config, rate, rate).update(params, state, params, value=rate)

    def refusal(reason: str) -> InputError:
        return InputError(f"The optimizer {config.name} cannot be used: {reason}")

    try:
        state = jax.eval_shape(init, SCALAR, params)
        updates, next_state = jax.eval_shape(update, SCALAR, params, state)
    except QuillaxError:
        raise
    except Exception as error:
        raise refusal(
            f"{type(error).__name__}: {str(error).partition('\n')[0]}\n"
            "It must be built from a traced rate and weight decay, and update from the gradients, "
            "its state, the parameters and the loss alone."
        ) from error

    if _shapes(updates) != _shapes(params):
        raise refusal("its updates do not have the parameters' shapes.")
    if _shapes(next_state) != _shapes(state) or _dtypes(next_state) != _dtypes(state):
        raise refusal("the shapes or types of its state change at its first step.")
    if any(map(_is_schedule_free, jax.tree.leaves(state, is_leaf=_is_schedule_free))):
        raise refusal(
            "a schedule-free method is evaluated at other weights than it trains, and a run "
            "validates and exports the ones that it trains."
        )
    try:  # With out_axes=None, vmap raises exactly if the state depends on the rate.
        jax.eval_shape(jax.vmap(init, (0, None), out_axes=None), jnp.zeros(2), params)
    except ValueError:
        raise refusal(
            "it copies the rate or the weight decay into its initial state, as "
            "optax.inject_hyperparams and Rprop do, so it would not follow the schedule."
        ) from None


def _shapes(tree: PyTree) -> tuple[object, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]


def _dtypes(tree: PyTree) -> list[jnp.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]


def _is_schedule_free(state: object) -> bool:
    return isinstance(state, optax.contrib.ScheduleFreeState)
