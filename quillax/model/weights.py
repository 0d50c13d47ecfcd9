"""A model's parameters: their shapes, places and counts, known without allocating them."""

import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from quillax import sharding
from quillax.batch import Tokens
from quillax.model.kernels import Kernels
from quillax.model.transformer import Params, Transformer, unstacked
from quillax.sharding import AnyMesh


class Weight(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str, ...]

    @property
    def is_matrix(self) -> bool:
        return len(self.axes) - self.axes.count("layers") > 1


def initial_params(model: Transformer, key: jax.Array) -> Params:
    """Fresh parameters, as a plain tree of arrays."""
    return _map_boxes(lambda box: box.value, _initializer(_plain(model))(key))


def _plain(model: Transformer) -> Transformer:
    """How a model computes does not change its weights, so its variants share one trace."""
    return model.clone(kernels=Kernels(), remat="none")


@functools.cache
def _initializer(plain: Transformer) -> Any:
    # One short row is enough to create the weights.
    return jax.jit(lambda key: plain.init(key, Tokens(jnp.zeros((1, 1), jnp.int32)))["params"])


def _map_boxes(function: Any, boxes: Params) -> Params:
    return jax.tree.map(function, boxes, is_leaf=lambda node: isinstance(node, nn.Partitioned))


def map_weights(function: Any, model: Transformer, *trees: Params) -> Params:
    """A tree like the parameters, of `function(Weight, *leaves of trees)`."""
    return jax.tree.map(
        function, _layout(_plain(model)), *trees, is_leaf=lambda node: isinstance(node, Weight)
    )


@functools.cache
def _layout(plain: Transformer) -> Params:
    boxes = _initializer(plain).eval_shape(jax.eval_shape(lambda: jax.random.key(0)))
    return _map_boxes(lambda box: Weight(box.value.shape, box.names), boxes)


def abstract_params(model: Transformer, mesh: AnyMesh) -> Params:
    """The shape, type and sharding of every parameter."""

    def abstract(weight: Weight) -> jax.ShapeDtypeStruct:
        placed = sharding.named(mesh, *weight.axes)
        return jax.ShapeDtypeStruct(weight.shape, jnp.float32, sharding=placed)

    return map_weights(abstract, model)


def parameter_count(model: Transformer) -> int:
    """All parameters, without the rows that pad the vocabulary."""

    def count(weight: Weight) -> int:
        sizes = zip(weight.axes, weight.shape, strict=True)
        return math.prod(model.vocab_size if axis == "vocabulary" else n for axis, n in sizes)

    return sum(jax.tree.leaves(map_weights(count, model)))


def flops_per_token(model: Transformer) -> int:
    """Forward and backward: 6 x parameters in products, plus causal attention."""
    config = model.config
    sizes = map_weights(lambda weight: weight.is_matrix * math.prod(weight.shape), model)
    multiplied = sum(jax.tree.leaves(sizes["blocks"])) + model.vocab_size * config.width
    return 6 * (multiplied + config.layers * config.width * config.context)


def for_inference(model: Transformer, params: Params) -> Params:
    """Parameters split into layers, with matrices already rounded to the products' type."""

    def rounded(weight: Weight, value: jax.Array) -> jax.Array:
        return value.astype(model.kernels.precision) if weight.is_matrix else value

    def convert(params: Params) -> Params:
        cast = map_weights(rounded, model, params)
        # Look-up tables stay in float32, as in training.
        head = {"head": cast["head"]} if "head" in cast else {}
        return params | head | {"blocks": unstacked(cast["blocks"])}

    return jax.jit(convert)(params)
