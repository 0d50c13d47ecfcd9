"""A model set up for inference: its devices, and its weights in the form that is fastest there."""

from collections.abc import Iterator
from dataclasses import replace

import jax

from quillax import sharding
from quillax.config import Config, InferencePrecision, MeshConfig
from quillax.config.settings import Setting
from quillax.model.kernels import Kernels
from quillax.model.kernels.hardware import Device
from quillax.model.stacked import Params
from quillax.model.transformer import Transformer
from quillax.model.weights import Weight, map_weights, parameter_count

MAX_WEIGHT_MEMORY_FRACTION = 0.6
_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}


def inference_kernels(
    model: Transformer, precision: InferencePrecision | None, tensor: int | None
) -> Kernels:
    """The kernels for `tensor`-way tensor parallelism.

    By default that is over the fewest accelerators that hold the weights.
    """
    config = model.config
    device = Device.current()
    # Validate it as a setting, for the same error message.
    precision = Setting("precision", InferencePrecision, None, "").check(
        precision or device.precision
    )
    if tensor is None and device.platform != "cpu":
        size = parameter_count(model) * _BYTES[precision]
        possible_sizes = [
            n for n in range(1, jax.local_device_count() + 1) if config.resolved_kv_heads % n == 0
        ]
        large_enough = [
            n for n in possible_sizes if size / n <= MAX_WEIGHT_MEMORY_FRACTION * device.memory
        ]
        tensor = min(large_enough, default=possible_sizes[-1])
    settings = Config(config, mesh=MeshConfig(data=1, tensor=1 if tensor is None else tensor))
    shape = sharding.mesh_shape(settings, jax.local_device_count(), is_local=True)
    kernels = Kernels.tuned(config, sharding.make_mesh(shape, is_local=True), device, precision)
    return replace(kernels, emulates_bfloat16=not device.has_bfloat16)


def for_inference(model: Transformer, weight_groups: Iterator[Params]) -> Params:
    """The parameters in the inference precision, with the blocks as a list of layers.

    `weight_groups` gives the weights outside the blocks, and then each layer's. They are converted
    one at a time, to save memory.
    """

    def converted(weight: Weight, value: jax.Array) -> object:
        if weight.is_linear and weight.name.startswith("blocks."):
            return model.kernels.cast_or_quantize(value)
        return value.astype("float32")

    @jax.jit
    def convert_block(weights: Params) -> Params:
        return map_weights(converted, model, {"blocks": weights})["blocks"]

    @jax.jit
    def convert_outside_blocks(weights: Params) -> Params:
        params = map_weights(converted, model, weights)
        if model.kernels.precision == "float32":
            return params
        # Look-ups stay in float32, as in training.
        head = weights["head" if "head" in weights else "embedding"]
        return params | {"head": model.kernels.cast_or_quantize(head)}

    return convert_outside_blocks(next(weight_groups)) | {
        "blocks": [convert_block(each) for each in weight_groups]
    }
