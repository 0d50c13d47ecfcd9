"""The small parts: linear layers, norms and dropout."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from quillax.config import ModelConfig
from quillax.model.kernels import Kernels

Stream = Float[Array, "batch sequence width"]

# At width 768 this is GPT-2's standard deviation of 0.02.
INIT_GAIN = 0.55

PRODUCT = "product"
"""Names the values that rematerialisation may keep."""


class Part(nn.Module):
    """Base of every part of the model."""

    config: ModelConfig
    kernels: Kernels = Kernels()

    def weight(
        self, name: str, shape: dict[str, int], *, std: float = 0.0, mean: float = 0.0
    ) -> Array:
        """A float32 parameter. `shape` maps its logical axes to their sizes."""

        def initial(key: Array) -> Array:
            sizes = tuple(shape.values())
            if not std:
                return jnp.full(sizes, mean)
            return mean + std * 3**0.5 * ((_noise(key, sizes) >> 8) / 2**23 - 1)  # Uniform.

        return self.stored(name, nn.with_partitioning(initial, tuple(shape)))

    def stored(self, name: str, initial: Callable[[Array], Any]) -> Array:
        # `self.param` would trace the initialiser again on every call, only to check a shape.
        if self.has_variable("params", name):
            return nn.unbox(self.get_variable("params", name))
        return self.param(name, initial)

    def linear(self, name: str, x: Array, shape: dict[str, int], gain: float = INIT_GAIN) -> Array:
        """x W^T + b, where `shape` is W's: outputs, then inputs."""
        config, (outputs, inputs) = self.config, shape.items()
        std = inputs[1] ** -0.5
        y = self.kernels.linear(x, self.weight(name, shape, std=gain * std))
        if config.lora_rank:  # LoRA (Hu et al. 2021): W + (alpha / rank) B A.
            rank = "rank", config.lora_rank
            a = self.weight(f"{name}_lora_a", dict([rank, inputs]), std=INIT_GAIN * std)
            b = self.weight(f"{name}_lora_b", dict([outputs, rank]))
            y += self.kernels.linear(self.kernels.linear(x, a) * config.lora_alpha / rank[1], b)
        kept = y.astype(jnp.bfloat16) if self.kernels.precision == "bfloat16" else y
        y = checkpoint_name(kept, PRODUCT).astype(y.dtype)
        if not config.has_bias(name):
            return y
        return self.kernels.add_bias(y, self.weight(f"{name}_bias", dict([outputs])))

    def norm(self, name: str, x: Array) -> Array:
        """RMSNorm or LayerNorm over the last axis, in float32."""
        shape = {"channels": x.shape[-1]}
        gain = self.weight(name, shape, mean=1.0)
        bias = self.weight(f"{name}_bias", shape) if self.config.norm == "layer" else None
        return self.kernels.norm(x, gain, bias, self.config.norm_epsilon)

    def dropout(self, x: Stream, keys: Array | None, site: Array | int) -> Stream:
        """Each row has its own key, so its mask is the same however the batch is split."""
        if keys is None or not self.config.dropout:
            return x
        noise = jax.vmap(lambda key: _noise(jax.random.fold_in(key, site), x.shape[1:]))(keys)
        rate = self.config.dropout
        return jnp.where(noise >= jnp.uint32(int(rate * 2**32)), x / (1 - rate), 0)


def _noise(key: Array, shape: tuple[int, ...]) -> Array:
    """32 random bits at each place. JAX's generator is slower to compile and to run."""
    seeds, places = jax.random.key_data(key), jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return hashed(hashed(places.reshape(shape) + seeds[0]) ^ seeds[1])


def hashed(x: Array) -> Array:
    """MurmurHash3's last step, in which each bit of the input affects every bit of the output."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
