"""Muon or AdamW, with a rate for each group of weights that holds as the model widens."""

from typing import Any

import optax
from jaxtyping import Array

from quillax import plugins, sharding
from quillax.config import ModelConfig, OptimizerConfig
from quillax.model import Params, Transformer
from quillax.model.weights import Weight, map_weights
from quillax.train.muon import orthogonalized_on_mesh

Scalar = Any  # A float, or a traced array of one.

BASE_WIDTH = 256

# Each group's rate at the base width, as a multiple of the hidden matrices' rate.
RELATIVE_RATES = {
    "muon": {"hidden": 1.0, "embedding": 4.0, "head": 0.1, "vector": 0.6},
    "adamw": {"hidden": 1.0, "embedding": 50.0, "head": 1.5, "vector": 10.0},
}


def trainable(model: Transformer, config: OptimizerConfig, params: Params) -> Params:
    """The parameters that training moves."""

    def moves(weight: Weight) -> bool:
        if model.config.lora_rank:
            return weight.is_adapter
        return not (config.freeze_embeddings and weight.name == "embedding")

    return map_weights(lambda weight, value: value if moves(weight) else None, model, params)


def make_optimizer(
    model: Transformer, config: OptimizerConfig, learning_rate: Scalar, weight_decay: Scalar
) -> optax.GradientTransformation:
    """An optax optimizer for the `trainable` parameters."""
    if plugins.is_import_path(config.name):
        return plugins.imported(config.name)(model, config, learning_rate, weight_decay)
    groups = trainable(model, config, map_weights(lambda w: _group(w, model.config), model))

    def scaled(weight: Weight, group: str, direction: Array, value: Array) -> Array:
        if config.name == "muon" and group == "hidden":
            placed = sharding.spec(*weight.axes)
            direction = orthogonalized_on_mesh(direction, placed, model.kernels)
        step = _relative_rate(weight, group, config, model.config.width) * direction
        return -learning_rate * (step + weight_decay * value if weight.is_matrix else step)

    def update(directions: Params, params: Any) -> Params:
        return map_weights(scaled, model, groups, directions, params)

    adam = optax.scale_by_adam(b1=config.first_beta, b2=config.beta2, eps=1e-10)
    momentum = optax.trace(config.momentum, nesterov=True)
    rules = map_weights(
        lambda _, group: config.name if group == "hidden" else "adamw", model, groups
    )
    return optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        optax.partition({"adamw": adam, "muon": momentum}, rules),
        optax.stateless(update),
    )


def _group(weight: Weight, config: ModelConfig) -> str:
    if not weight.is_matrix:
        return "vector"
    if "layers" in weight.axes:
        return "hidden"
    # Without the norm, embeddings are small, so they move at the head's pace.
    return "embedding" if weight.name != "head" and config.normalises_embeddings else "head"


def _relative_rate(weight: Weight, group: str, config: OptimizerConfig, width: int) -> float:
    """Maximal-update scaling: a step changes each activation by as much at any width."""
    if config.name == "adamw" and not config.width_scaled:
        return 1.0
    rate = RELATIVE_RATES[config.name][group]
    if config.name == "muon" and group == "hidden":
        outputs, inputs = weight.shape[-2:]
        return rate * max(1, outputs / inputs) ** 0.5
    is_scaled = config.width_scaled and group in ("hidden", "head")
    return rate * BASE_WIDTH / width if is_scaled else rate
