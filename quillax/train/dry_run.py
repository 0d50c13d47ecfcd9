"""What a run would cost. Nothing is written, tokenized, allocated or compiled."""

from dataclasses import dataclass

import jax
from jax.sharding import AbstractMesh, AxisType

from quillax import sharding
from quillax.config import Config, Remat
from quillax.data.corpus import source_sizes, vocabulary_size
from quillax.errors import InputError
from quillax.interop.export import architecture
from quillax.model import Kernels, Transformer, flops_per_token, parameter_count
from quillax.model.kernels.hardware import Device
from quillax.train.plan import Plan, count_steps


@dataclass(frozen=True)
class Estimate:
    parameters: int
    flops: float
    steps: int
    tokens: int
    epochs: dict[str, float] | None
    """By source, if data was given."""
    epochs_are_exact: bool | None
    """Text that is not prepared is judged by its files' sizes."""
    device: str
    mesh: dict[str, int]
    micro_batch_size: int
    remat: Remat
    bytes_per_device: int
    fits: bool
    export: dict[str, str]
    """For each format, the architecture that it would be, or why it cannot be exported."""


def estimate(config: Config, device_name: str | None = None) -> Estimate:
    """For the settings' mesh, whether or not it is at hand, on this or a named kind of device."""
    if config.train.embeddings_from and not config.data.tokenizer:
        config = config.updated({"data": {"tokenizer": config.train.embeddings_from}})
    device = Device.named(device_name) if device_name else Device.at_hand()
    asked = config.mesh
    split = asked.fsdp * asked.context * asked.tensor
    devices = split * (asked.data or max(1, jax.device_count() // split))
    shape = sharding.mesh_shape(config, devices)
    mesh = AbstractMesh(shape, sharding.MESH_AXES, (AxisType.Auto,) * len(shape))
    kernels = Kernels.for_training(config, mesh, device)
    model = Transformer.sized(config.model, vocabulary_size(config.data), kernels)
    plan = Plan.choose(config, model, device)

    sizes = source_sizes(config.data) if config.data.paths else []
    steps = count_steps(config, model, [size.tokens for size in sizes])
    tokens = steps * config.train.batch_size * config.row_length
    shares = zip(sizes, config.data.shares, strict=False)
    return Estimate(
        parameters=parameter_count(model),
        flops=float(tokens * flops_per_token(model, config.row_length)),
        steps=steps,
        tokens=tokens,
        epochs={size.name: tokens * share / max(1, size.tokens) for size, share in shares} or None,
        epochs_are_exact=all(size.is_exact for size in sizes) if sizes else None,
        device=device.name,
        mesh=dict(mesh.shape),
        micro_batch_size=plan.micro_batch_size,
        remat=plan.model.remat,
        bytes_per_device=plan.bytes_per_device,
        fits=plan.bytes_per_device <= device.memory,
        export={format: _exported_as(format, config) for format in ("hf", "gguf")},
    )


def _exported_as(format: str, config: Config) -> str:
    try:
        return architecture(format, config.model)
    except InputError as refusal:
        return f"cannot be exported. {refusal}"
