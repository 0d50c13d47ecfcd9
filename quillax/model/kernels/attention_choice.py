"""Which attention kernel runs, and how its arguments are sharded."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from quillax import sharding
from quillax.model.kernels import attention, flash
from quillax.model.kernels.attention import Attend, Bias, Keys, Mask, Queries, TokenLayout

if TYPE_CHECKING:
    from quillax.model.kernels.choice import Kernels

_FLASH_NAMES = {"gpu": "cuDNN flash", "tpu": "splash"}


def unmet_flash_requirements(
    kernels: "Kernels", head_dim: int, lengths: tuple[int, ...], *, has_bias: bool
) -> list[str]:
    """What keeps flash attention from running. With nothing in the list, it runs."""
    requirements = {
        "bfloat16": kernels.precision != "float32",
        "positions other than alibi or relative": not has_bias,
    }
    if kernels.platform == "tpu":
        is_tiled = all(length % flash.SPLASH_TILE == 0 for length in lengths)
        requirements[f"rows that are a multiple of {flash.SPLASH_TILE} tokens"] = is_tiled
        requirements["a mesh.context of 1"] = not kernels.splits_sequences
    else:
        requirements["an NVIDIA Ampere GPU or later"] = kernels.has_cudnn
        requirements["heads of a multiple of 8 up to 128"] = head_dim % 8 == 0 and head_dim <= 128
    return [name for name, is_met in requirements.items() if not is_met]


def describe(platform: str, unmet: list[str]) -> str:
    if platform not in _FLASH_NAMES:
        return "blocked XLA attention"
    name = _FLASH_NAMES[platform]
    if unmet:
        return f"XLA attention ({name} is faster, but needs {' and '.join(unmet)})"
    return f"{name} attention"


def attend(
    kernels: "Kernels", q: Queries, k: Keys, v: Keys, mask: Mask, bias: Bias | None, *, cached: bool
) -> Queries:
    """Queries stay split along the sequence, and each device gathers all keys and values."""
    if cached:
        kernel: Attend = functools.partial(_attend_to_cache, kernels)
    else:
        lengths = q.shape[2], k.shape[2]
        unmet = unmet_flash_requirements(kernels, q.shape[3], lengths, has_bias=bias is not None)
        kernel = functools.partial(_attend_without_cache, kernels, can_use_flash=not unmet)

    def specs(layout: TokenLayout, axis: str | None) -> TokenLayout:
        return jax.tree.map(lambda x: sharding.spec("batch" if len(x) > 1 else None, axis), layout)

    query_spec = sharding.spec("batch", "heads", "sequence")
    key_spec = sharding.spec("batch", "heads")
    mask_spec = replace(mask, queries=specs(mask.queries, "sequence"), keys=specs(mask.keys, None))
    input_specs = query_spec, key_spec, key_spec, mask_spec, query_spec
    return sharding.per_device(kernel, kernels.mesh, input_specs, query_spec)(q, k, v, mask, bias)


def _attend_to_cache(
    kernels: "Kernels", q: Queries, k: Keys, v: Keys, mask: Mask, bias: Bias | None
) -> Queries:
    if kernels.falls_back_to_float32(q):
        v = v.astype(jnp.float32)
    return attention.reference(q, k, v, mask, bias, kernels.matmul_to_float32, cached=True)


def _attend_without_cache(
    kernels: "Kernels",
    q: Queries,
    k: Keys,
    v: Keys,
    mask: Mask,
    bias: Bias | None,
    *,
    can_use_flash: bool,
) -> Queries:
    """For keys in the same order as the queries, which lets masked blocks be skipped."""
    is_split = kernels.splits_sequences
    has_cudnn = can_use_flash and kernels.has_cudnn
    if can_use_flash and kernels.platform == "tpu" and mask.queries.prefix_segments is None:
        return flash.splash(q, k, v, mask)
    # cuDNN has no window that looks ahead.
    if has_cudnn and mask.is_unpacked and not is_split and (mask.is_causal or not mask.window):
        return flash.cudnn(q, k, v, mask, implicit_mask=True)

    reference = functools.partial(attention.reference, matmul=kernels.matmul_to_float32)
    # cuDNN's backward pass with an explicit mask needs even lengths.
    kernel: Attend = flash.cudnn if has_cudnn and q.shape[2] % 2 == 0 else reference
    if attention.has_narrow_window(mask):
        shard = jax.lax.axis_index(sharding.PLACEMENT["sequence"]) if is_split else 0
        return attention.banded(kernel, q, k, v, mask, bias, query_offset=shard * q.shape[2])
    if mask.is_causal and kernel is reference and not is_split:
        return attention.blocked(kernel, q, k, v, mask, bias)
    return kernel(q, k, v, mask, bias)
