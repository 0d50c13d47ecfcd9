"""A model's parameters: their shapes, places and counts, known without allocating them."""

import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from quillax import sharding
from quillax.batch import Tokens
from quillax.model.kernels import Kernels
from quillax.model.transformer import Params, Transformer
from quillax.sharding import AnyMesh


class Weight(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    name: str
    """Its keys in the tree, as in blocks.mlp.up."""

    @property
    def is_adapter(self) -> bool:
        return "rank" in self.axes

    @property
    def is_matrix(self) -> bool:
        return len(self.axes) - self.axes.count("layers") > 1 and "channels" not in self.axes


def initial_params(model: Transformer, key: jax.Array) -> Params:
    """Fresh parameters, as a plain tree of arrays."""
    return _map_boxes(lambda box: box.value, _initializer(_plain(model))(key))


def _plain(model: Transformer) -> Transformer:
    """How a model computes does not change its weights, so its variants share one trace."""
    return model.clone(kernels=Kernels(), remat="none")


@functools.cache
def _initializer(plain: Transformer) -> Any:
    # One short row is enough to create the weights.
    def initial(key: jax.Array) -> Params:
        row = Tokens(jnp.zeros((1, 1), jnp.int32))
        return plain.init(key, row._replace(source=row))["params"]

    return jax.jit(initial)


def _map_boxes(function: Any, boxes: Params) -> Params:
    return jax.tree.map(function, boxes, is_leaf=lambda node: isinstance(node, nn.Partitioned))


def map_weights(function: Any, model: Transformer, *trees: Params) -> Params:
    """A tree of `function(Weight, *leaves of trees)`, like the first tree or else the parameters.

    Where the function returns None, the result has no entry.
    """

    def walk(layout: Any, *nodes: Any) -> Any:
        if isinstance(layout, Weight):
            return function(layout, *nodes)
        keys = nodes[0] if nodes else layout
        mapped = {key: walk(layout[key], *(node[key] for node in nodes)) for key in keys}
        return {key: value for key, value in mapped.items() if value is not None} or None

    return walk(_layout(_plain(model)), *trees) or {}


def overlaid(params: Params, some: Params) -> Params:
    """`params`, with the leaves that `some` has taken from it."""
    return unflatten_dict(flatten_dict(params) | flatten_dict(some))


@functools.cache
def _layout(plain: Transformer) -> Params:
    boxes = _initializer(plain).eval_shape(jax.eval_shape(lambda: jax.random.key(0)))
    flat = flatten_dict(boxes, sep=".")
    layout = {name: Weight(box.value.shape, box.names, name) for name, box in flat.items()}
    return unflatten_dict(layout, sep=".")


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


def flops_per_token(model: Transformer, length: int | None = None) -> int:
    """Forward and backward: 6 x parameters in products, plus attention.

    A token of an encoder-decoder is one of the source and one of the target.
    """
    config, length = model.config, length or model.config.context

    def multiplied(weight: Weight) -> int:
        return (weight.is_matrix and "layers" in weight.axes) * math.prod(weight.shape)

    weights = sum(jax.tree.leaves(map_weights(multiplied, model)))
    # Twice the keys that a query sees on average, in a causal layer.
    reaches = (min(length, config.window_of(layer) or length) for layer in range(config.layers))
    keys = sum(reach * (2 * length - reach) // length for reach in reaches)
    # An encoder looks both ways, and cross-attention at the whole source.
    keys = {"decoder": keys, "encoder": 2 * keys}.get(
        config.architecture, 3 * keys + 2 * config.layers * length
    )
    return 6 * (weights + (model.vocab_size + keys) * config.width)


def merged(model: Transformer, params: Params) -> Params:
    """The parameters of a model without adapters that computes the same."""
    flat, config = flatten_dict(params, sep="."), model.config
    for name in [name for name in flat if f"{name}_lora_a" in flat]:
        a, b = flat.pop(f"{name}_lora_a"), flat.pop(f"{name}_lora_b")
        flat[name] += config.lora_alpha / config.lora_rank * jnp.matmul(b, a, precision="highest")
    return unflatten_dict(flat, sep=".")
