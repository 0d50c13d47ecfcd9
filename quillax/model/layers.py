"""`Part`, the base class that gives every module its weights, linear layers, norms and dropout."""

import functools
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
from quillax.model.roles import Role, with_role

HiddenStates = Float[Array, "batch sequence width"]

# At width 768 this is GPT-2's standard deviation of 0.02.
INIT_GAIN = 0.55

MATMUL_TAG = "matmul"
"""Tags the results that activation checkpointing may keep."""


class Part(nn.Module):
    """Base of every part of the model."""

    config: ModelConfig
    kernels: Kernels = Kernels()

    def weight(
        self,
        name: str,
        shape: dict[str, int],
        *,
        std: float = 0.0,
        mean: float = 0.0,
        role: Role | None = None,
        **traits: Any,
    ) -> Array:
        """A float32 parameter, drawn uniformly. `shape` maps its logical axes to their sizes.

        By default its role is "hidden" if it has several axes and none is "channels", and
        otherwise "vector". A hidden weight ends in [outputs, inputs], and any axes before those
        stack several matrices. `traits` are other fields of `ParameterBox`.
        """

        def initial(key: Array) -> Array:
            sizes = tuple(shape.values())
            if not std:
                return jnp.full(sizes, mean)
            top_24_bits = _random_bits(key, sizes) >> 8  # As many as float32 holds exactly.
            uniform = top_24_bits / 2**23 - 1  # From -1 to 1.
            return mean + std * 3**0.5 * uniform

        role = role or ("hidden" if len(shape) > 1 and "channels" not in shape else "vector")
        initializer = with_role(initial, role, tuple(shape), inputs_first=False, **traits)
        return self.parameter(name, initializer)

    def parameter(self, name: str, initial: Callable[[Array], Any]) -> Array:
        """As Flax's `param`, which traces the initializer on every call only to check a shape."""
        if self.has_variable("params", name):
            return nn.unbox(self.get_variable("params", name))
        return self.param(name, initial)

    def linear(self, name: str, x: Array, shape: dict[str, int], gain: float = INIT_GAIN) -> Array:
        """x W^T + b. `shape` is W's: outputs, then inputs. W starts at `gain` / sqrt(inputs)."""
        config = self.config
        (output_axis, fan_out), (input_axis, fan_in) = shape.items()
        std = fan_in**-0.5
        weight = self.weight(name, shape, std=gain * std, role="hidden", is_linear=True)
        y = self.kernels.linear(x, weight)
        if config.lora_rank:  # LoRA (Hu et al. 2021): W + (alpha / rank) B A.
            rank = config.lora_rank
            adapter = functools.partial(self.weight, role="hidden", is_linear=True, is_adapter=True)
            a = adapter(f"{name}_lora_a", {"rank": rank, input_axis: fan_in}, std=INIT_GAIN * std)
            b = adapter(f"{name}_lora_b", {output_axis: fan_out, "rank": rank})
            low_rank = self.kernels.linear(x, a) * config.lora_alpha / rank
            y += self.kernels.linear(low_rank, b)
        # Tag the result in the matmul's precision, so that checkpointing saves no wider a copy.
        saved = y.astype(jnp.bfloat16) if self.kernels.precision == "bfloat16" else y
        y = checkpoint_name(saved, MATMUL_TAG).astype(y.dtype)
        if not config.has_bias(name):
            return y
        return self.kernels.add_bias(y, self.weight(f"{name}_bias", {output_axis: fan_out}))

    def norm(self, name: str, x: Array) -> Array:
        """RMSNorm or LayerNorm over the last axis, in float32."""
        shape = {"channels": x.shape[-1]}
        gain = self.weight(name, shape, mean=1.0)
        bias = self.weight(f"{name}_bias", shape) if self.config.norm == "layer" else None
        return self.kernels.norm(x, gain, bias, self.config.norm_epsilon)

    def dropout(self, x: HiddenStates, keys: Array | None, site: Array | int) -> HiddenStates:
        """Each row has its own key, so its mask is the same however the batch is split.

        Each use of dropout in a block needs a `site` number of its own.
        """
        if keys is None or not self.config.dropout:
            return x
        noise = jax.vmap(lambda key: _random_bits(jax.random.fold_in(key, site), x.shape[1:]))(keys)
        rate = self.config.dropout
        return jnp.where(noise >= jnp.uint32(int(rate * 2**32)), x / (1 - rate), 0)


def _random_bits(key: Array, shape: tuple[int, ...]) -> Array:
    """32 random bits for each element. JAX's generator is slower to compile and to run."""
    seeds = jax.random.key_data(key)
    indices = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return hash32(hash32(indices.reshape(shape) + seeds[0]) ^ seeds[1])


def hash32(x: Array) -> Array:
    """MurmurHash3's last step, in which each bit of the input affects every bit of the output."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
