"""What a parameter is for. Its part declares that, and the optimizer and the FLOP count read it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import flax.linen as nn
from flax import struct

from quillax.errors import InputError

Role = Literal["hidden", "embedding", "head", "vector"]
"""A matrix between hidden states, a look-up table, the output matrix, or anything else."""


class ParameterBox(nn.Partitioned):
    """Flax's box for a parameter and the names of its axes, with what else its part declares."""

    role: Role = struct.field(pytree_node=False, default="vector")
    active_share: float = struct.field(pytree_node=False, default=1.0)
    """How much of it one token uses: 2 / 8 for the top two of eight stacked experts."""
    inputs_first: bool = struct.field(pytree_node=False, default=False)
    """Its last two axes are [inputs, outputs], as in Flax's layers, and not [outputs, inputs]."""
    is_linear: bool = struct.field(pytree_node=False, default=False)
    """Only `Kernels.linear` reads it, so it may be quantized for inference."""
    is_adapter: bool = struct.field(pytree_node=False, default=False)


def with_role(
    initializer: Callable[..., Any], role: Role, axes: Sequence[str | None] = (), **traits: Any
) -> Callable[..., ParameterBox]:
    """An initializer for a stock Flax layer, as in `nn.Dense(8, kernel_init=with_role(...))`.

    `axes` are logical names, which decide the sharding. `traits` are other `ParameterBox` fields.
    """
    if role not in get_args(Role):
        raise InputError(f"A weight's role cannot be {role!r}. Use {', '.join(get_args(Role))}.")

    def initialize(*arguments: Any, **options: Any) -> ParameterBox:
        value = initializer(*arguments, **options)
        if role == "hidden" and value.ndim < 2:
            raise InputError(f"A hidden weight is a matrix, but this one has shape {value.shape}.")
        names = tuple(axes) or (None,) * value.ndim
        return ParameterBox(value, names, role=role, inputs_first=True).replace(**traits)

    return initialize


def with_metadata(name: str, parameter: Any) -> ParameterBox:
    """A parameter that declares nothing is taken to follow the conventions of Flax's layers."""
    if isinstance(parameter, ParameterBox):
        return parameter
    value = nn.unbox(parameter)
    axes = parameter.names if isinstance(parameter, nn.Partitioned) else (None,) * value.ndim
    role: Role = "vector"
    if name == "embedding":
        role = "embedding"
    elif value.ndim >= 2 and min(value.shape[-2:]) > 1:  # A depthwise filter is not a matrix.
        role = "hidden"
    return ParameterBox(value, axes, role=role, inputs_first=True)
