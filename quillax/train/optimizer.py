"""Muon or AdamW, with per-group learning rates that transfer across widths (muP)."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from quillax import sharding
from quillax.common import plugins
from quillax.config import ModelConfig, OptimizerConfig
from quillax.model import Params, Transformer
from quillax.model.roles import Role
from quillax.model.weights import Weight, map_weights
from quillax.train.muon import orthogonalized_on_mesh
from quillax.train.optimizer_plugins import plugin_optimizer

BASE_WIDTH = 256

# Each group's learning rate at the base width, as a multiple of the hidden matrices'.
MUON_RATES = {"hidden": 1.0, "embedding": 4.0, "head": 0.1, "vector": 0.6}
ADAM_RATES = {"hidden": 1.0, "embedding": 50.0, "head": 1.5, "vector": 10.0}


def trainable(model: Transformer, config: OptimizerConfig, params: Params) -> Params:
    """The parameters that training updates: LoRA's adapters, or else all that are not frozen."""

    def is_trainable(weight: Weight) -> bool:
        if model.config.lora_rank:
            return weight.is_adapter
        return not (config.freeze_embeddings and weight.name == "embedding")

    return map_weights(lambda weight, value: value if is_trainable(weight) else None, model, params)


def make_optimizer(
    model: Transformer, config: OptimizerConfig, learning_rate: ArrayLike, weight_decay: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """An optax optimizer for the `trainable` parameters."""
    if plugins.is_import_path(config.name):
        return plugin_optimizer(model, config, learning_rate, weight_decay)

    def method_name(_: Weight, group: Role) -> str:
        return config.name if group == "hidden" else "adamw"

    adam = optax.scale_by_adam(b1=config.first_beta, b2=config.beta2, eps=1e-10)
    momentum = optax.trace(config.momentum, nesterov=True)
    labels = map_weights(method_name, model, parameter_groups(model, config))
    scale = scale_by_group(model, config, learning_rate, weight_decay)

    def update(directions: Params, params: Params) -> Params:
        if config.name == "muon":
            directions = _orthogonalized(model, directions)
        return scale.update(directions, optax.EmptyState(), params)[0]

    # Checkpoints hold this chain's state, so it must keep its three transformations.
    return optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        optax.partition({"adamw": adam, "muon": momentum}, labels),
        optax.stateless(update),
    )


def parameter_groups(model: Transformer, config: OptimizerConfig) -> Params:
    """Labels for `optax.partition`: hidden, embedding, head or vector."""
    return trainable(model, config, map_weights(lambda weight: _group(weight, model.config), model))


def scale_by_group(
    model: Transformer, config: OptimizerConfig, learning_rate: ArrayLike, weight_decay: ArrayLike
) -> optax.GradientTransformation:
    """The end of a chain: -learning_rate * (group's rate * direction + weight_decay * W).

    Only matrices decay. A plug-in gets Adam's group rates, which suit any direction whose entries
    have a magnitude near 1, such as Lion's.
    """

    def scaled(weight: Weight, direction: Array, value: Array) -> Array:
        step = _relative_rate(weight, config, model.config) * direction
        if weight.is_matrix:
            step += weight_decay * value
        return -jnp.asarray(learning_rate) * step

    return optax.stateless(
        lambda directions, params: map_weights(scaled, model, directions, params)
    )


def _orthogonalized(model: Transformer, directions: Params) -> Params:
    def orthogonalize(weight: Weight, direction: Array) -> Array:
        if weight.role != "hidden":
            return direction
        stack = direction.reshape(-1, *weight.shape[-2:])  # Layers and experts alike.
        spec = sharding.spec(None, *weight.axes[-2:])
        return orthogonalized_on_mesh(stack, spec, model.kernels).reshape(weight.shape)

    return map_weights(orthogonalize, model, directions)


def _group(weight: Weight, config: ModelConfig) -> Role:
    if weight.role == "embedding" and not config.normalises_embeddings:
        return "head"  # Without the norm, embeddings are small, so they take the head's rate.
    return weight.role


def _relative_rate(weight: Weight, config: OptimizerConfig, model: ModelConfig) -> float:
    """muP (Yang et al. 2022): a step changes each activation by as much at any width."""
    group, is_muon = _group(weight, model), config.name == "muon"
    if not is_muon and not config.width_scaled:
        return 1.0
    rate = MUON_RATES[group] if is_muon else ADAM_RATES[group]
    if is_muon and group == "hidden":
        return rate * max(1, weight.fan_out / weight.fan_in) ** 0.5
    if config.width_scaled and group in ("hidden", "head"):
        return rate * BASE_WIDTH / model.width
    return rate
