"""A model's parameters: their shapes, shardings and counts, known without allocating them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from quillax import sharding
from quillax.batch import Tokens
from quillax.errors import InputError
from quillax.model.block import mixer_flops
from quillax.model.kernels import Kernels
from quillax.model.roles import ParameterBox, Role
from quillax.model.stacked import Params
from quillax.model.transformer import Transformer
from quillax.sharding import AnyMesh

_ATTENTION_INPUTS = "attention.query", "attention.key", "attention.value"


class Weight(NamedTuple):
    """One array of the parameter tree. `ParameterBox` explains the fields from `role` on."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    name: str
    """Its keys in the tree, as in blocks.mlp.up."""
    role: Role
    active_share: float
    inputs_first: bool
    is_linear: bool
    is_adapter: bool

    @classmethod
    def of(cls, name: str, box: ParameterBox) -> "Weight":
        return cls(
            shape=box.value.shape,
            axes=box.names,
            name=name,
            role=box.role,
            active_share=box.active_share,
            inputs_first=box.inputs_first,
            is_linear=box.is_linear,
            is_adapter=box.is_adapter,
        )

    @property
    def is_matrix(self) -> bool:
        return self.role != "vector"

    @property
    def fan_in(self) -> int:
        """A hidden weight's inputs. Its last two axes are a matrix, and any others stack those."""
        return self.shape[-2 if self.inputs_first else -1]

    @property
    def fan_out(self) -> int:
        return self.shape[-1 if self.inputs_first else -2]


def initial_params(model: Transformer, key: jax.Array) -> Params:
    """Fresh parameters, as a plain tree of arrays."""
    return _map_boxes(lambda box: box.value, _initializer(_with_default_kernels(model))(key))


def _with_default_kernels(model: Transformer) -> Transformer:
    """Kernels and remat do not affect the weights, so a model's variants can share one trace."""
    return model.clone(kernels=Kernels(), remat="none")


@functools.cache
def _initializer(model: Transformer) -> jax.stages.Wrapped:
    # One short row is enough to create the weights. Only an encoder-decoder reads the source.
    def initial(key: jax.Array) -> Params:
        row = Tokens(jnp.zeros((1, 1), jnp.int32))
        return model.init(key, row._replace(source=row))["params"]

    return jax.jit(initial)


def _map_boxes(function: Callable[[ParameterBox], Any], boxes: Params) -> Params:
    return jax.tree.map(function, boxes, is_leaf=lambda node: isinstance(node, nn.Partitioned))


def map_weights(function: Callable[..., Any], model: Transformer, *trees: Params) -> Params:
    """A tree of `function(Weight, *leaves of trees)`, like the first tree or else the parameters.

    Where the function returns None, the result has no entry.
    """

    def walk(layout: Any, *nodes: Any) -> Any:
        if isinstance(layout, Weight):
            return function(layout, *nodes)
        keys = nodes[0] if nodes else layout
        mapped = {key: walk(layout[key], *(node[key] for node in nodes)) for key in keys}
        kept = {key: value for key, value in mapped.items() if value is not None}
        return kept if kept else None

    return walk(_weight_tree(_with_default_kernels(model)), *trees) or {}


def replace_leaves(params: Params, replacements: Params) -> Params:
    """`params`, updated from a tree that has only some of its leaves."""
    return unflatten_dict(flatten_dict(params) | flatten_dict(replacements))


@functools.cache
def _weight_tree(model: Transformer) -> Params:
    """A tree like the parameters, of `Weight`s."""
    boxes = jax.eval_shape(_initializer(model), jax.eval_shape(lambda: jax.random.key(0)))
    flat = flatten_dict(boxes, sep=".")
    layout = {name: Weight.of(name, box) for name, box in flat.items()}
    return unflatten_dict(layout, sep=".")


def abstract_params(model: Transformer, mesh: AnyMesh) -> Params:
    """The shape, type and sharding of every parameter."""

    def abstract(weight: Weight) -> jax.ShapeDtypeStruct:
        for axis, size in zip(weight.axes, weight.shape, strict=True):
            if axis and size % (shards := sharding.shards(mesh, axis)):
                raise InputError(
                    f"The {axis} axis of the weight {weight.name} ({size}) must be a multiple of "
                    f"mesh.{sharding.PLACEMENT[axis]} ({shards})."
                )
        placed = sharding.named(mesh, *weight.axes)
        return jax.ShapeDtypeStruct(weight.shape, jnp.float32, sharding=placed)

    return map_weights(abstract, model)


def parameter_count(model: Transformer) -> int:
    """All parameters, without the rows that pad the vocabulary."""

    def count(weight: Weight) -> int:
        sizes = zip(weight.axes, weight.shape, strict=True)
        return math.prod(model.vocab_size if axis == "vocabulary" else n for axis, n in sizes)

    return sum(jax.tree.leaves(map_weights(count, model)))


def flops_per_token(
    model: Transformer, length: int | None = None, *, freeze_embeddings: bool = False
) -> int:
    """The forward and backward passes' matmuls, without recomputation.

    A weight costs 2 FLOPs in the forward pass, 2 for its input's gradient, and 2 for its own unless
    it is frozen. A token of an encoder-decoder is one of the source and one of the target.
    """
    config = model.config
    length = length or model.config.context
    first_layer = config.layer_specs[0]

    def in_blocks(weight: Weight) -> int:
        if weight.role != "hidden":
            return 0
        size = round(math.prod(weight.shape) * weight.active_share)
        if weight.is_adapter or not config.lora_rank:
            return 6 * size
        reads_embeddings = weight.name.endswith(_ATTENTION_INPUTS) and first_layer.is_attention
        if reads_embeddings:
            # Nothing before the first layer is trained, so its input needs no gradient.
            first_input_gradient = 2 * size // weight.shape[0]  # Axis 0 stacks the layers.
            return 4 * size - first_input_gradient
        return 4 * size

    is_head_frozen = bool(config.lora_rank) or (freeze_embeddings and config.tie_embeddings)
    head = (4 if is_head_frozen else 6) * model.vocab_size * config.width
    blocks = sum(jax.tree.leaves(map_weights(in_blocks, model)))
    stacks = [config, config.encoder] if config.has_source else [config]
    mixers = sum(mixer_flops(each, spec, length) for each in stacks for spec in each.layer_specs)
    return blocks + head + round(mixers + config.cross_attention_flops(length))


def merge_adapters(model: Transformer, params: Params) -> Params:
    """The parameters with each LoRA adapter merged into its matrix, and removed."""
    config = model.config
    flat = flatten_dict(params, sep=".")
    for name in [name for name in flat if f"{name}_lora_a" in flat]:
        a, b = flat.pop(f"{name}_lora_a"), flat.pop(f"{name}_lora_b")
        flat[name] += config.lora_alpha / config.lora_rank * jnp.matmul(b, a, precision="highest")
    return unflatten_dict(flat, sep=".")
