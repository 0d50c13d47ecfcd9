"""The device mesh, and the one table that places logical axes on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from quillax.config import Config
from quillax.errors import InputError

AnyMesh = Mesh | AbstractMesh

MESH_AXES = ("data", "fsdp", "context", "tensor")

# An axis that is not listed, such as "layers" or a norm's "channels", is whole on every device.
PLACEMENT: dict[str | None, str | tuple[str, ...]] = {
    # Activations
    "batch": ("data", "fsdp"),
    "sequence": "context",
    "features": "tensor",  # The residual stream's width, in an activation.
    # Weights
    "width": "fsdp",  # The same size, in a weight.
    "heads": "tensor",
    "hidden": "tensor",
    "vocabulary": "tensor",
}


def spec(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(PLACEMENT.get(axis) for axis in axes))


def named(mesh: AnyMesh, *axes: str | None) -> NamedSharding:
    return NamedSharding(mesh, spec(*axes))


def shards(mesh: AnyMesh, axis: str) -> int:
    """The number of shards of a logical axis."""
    placed = PLACEMENT.get(axis, ())
    return math.prod(mesh.shape[name] for name in ([placed] if isinstance(placed, str) else placed))


def constrain(x: jax.Array, mesh: AnyMesh | None, *axes: str | None) -> jax.Array:
    if mesh is None or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, named(mesh, *axes))


def per_device(
    function: Callable[..., Any], mesh: AnyMesh | None, inputs: Any, outputs: Any
) -> Callable[..., Any]:
    """Run a function on each device's own shard of its arguments."""
    if mesh is None or mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def mesh_shape(settings: Config, devices: int, *, is_local: bool = False) -> tuple[int, ...]:
    """The size of each of `MESH_AXES`, once it is known to suit the devices and the model."""
    config, model = settings.mesh, settings.model
    others = config.fsdp * config.context * config.tensor
    shape = (config.data or max(1, devices // others), config.fsdp, config.context, config.tensor)
    # Every host must take part, and a mesh with no mesh.data is meant to use every device.
    may_be_smaller = config.data is not None and (is_local or jax.process_count() == 1)
    if math.prod(shape) > devices or (math.prod(shape) < devices and not may_be_smaller):
        sizes = " x ".join(f"{axis} {size}" for axis, size in zip(MESH_AXES, shape, strict=True))
        raise InputError(
            f"The mesh ({sizes}) needs {math.prod(shape)} devices, but there are {devices}."
        )
    for axis, key, size in [
        ("fsdp", "model.width", model.width),
        ("context", "model.context, or train.sequence-length", settings.row_length),
        ("tensor", "model.kv-heads", model.resolved_kv_heads),
        ("tensor", "The MLP's hidden size", model.hidden_width),
    ]:
        if size % (count := getattr(config, axis)):
            raise InputError(f"{key} ({size}) must be a multiple of mesh.{axis} ({count}).")
    return shape


def make_mesh(shape: Sequence[int] = (1, 1, 1, 1), *, is_local: bool = False) -> Mesh:
    """A mesh of the first devices. A mesh of one is this process's own first device."""
    size = math.prod(shape)
    devices = (jax.local_devices() if is_local or size == 1 else jax.devices())[:size]
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES, axis_types=(jax.sharding.AxisType.Auto,) * len(MESH_AXES))
