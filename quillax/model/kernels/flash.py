"""Attention that never stores its scores: cuDNN's on NVIDIA GPUs, and splash on TPUs."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from quillax.batch import PADDING
from quillax.model.kernels.attention import Bias, Keys, Mask, Queries, TokenLayout

SPLASH_TILE = 128
SPLASH_BLOCK = 512


def cudnn(
    q: Queries,
    k: Keys,
    v: Keys,
    mask: Mask,
    bias: Bias | None = None,
    *,
    implicit_mask: bool = False,
) -> Queries:
    """With `implicit_mask`, cuDNN works the mask out from the shapes, and skips masked blocks."""
    assert bias is None
    q, k, v = (x.astype(jnp.bfloat16).swapaxes(1, 2) for x in (q, k, v))
    masking: dict[str, Any]
    if implicit_mask:
        window = (mask.window - 1, 0) if mask.window else None
        masking = {"is_causal": mask.is_causal, "local_window_size": window}
    else:
        masking = {"mask": mask.allowed()[:, None]}
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **masking).swapaxes(1, 2)


def splash(q: Queries, k: Keys, v: Keys, mask: Mask, *, interpret: bool = False) -> Queries:
    """For keys in the queries' order, in whole tiles, and with no prefix_segments."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    shape = q.shape[2], k.shape[2]
    pattern: Any = library.CausalMask(shape) if mask.is_causal else library.FullMask(shape)
    if mask.window:
        reach = mask.window - 1
        pattern = library.LocalMask(shape, (reach, 0 if mask.is_causal else reach), offset=0)
    rows, columns = (math.gcd(SPLASH_BLOCK, length) for length in shape)
    sizes = library.BlockSizes(
        block_q=rows,
        block_kv=columns,
        block_kv_compute=columns,
        block_q_dkv=rows,
        block_kv_dkv=columns,
        block_kv_dkv_compute=columns,
        block_q_dq=rows,
        block_kv_dq=columns,
    )
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([pattern] * q.shape[1]), block_sizes=sizes, interpret=interpret
    )

    def segments(layout: TokenLayout) -> jax.Array:
        own = jnp.where(
            layout.positions == PADDING, -1, 0 if layout.segments is None else layout.segments
        )
        return jnp.broadcast_to(own, (len(q), own.shape[1])).astype(jnp.int32)

    ids = (
        None
        if mask.is_unpacked
        else library.SegmentIds(segments(mask.queries), segments(mask.keys))
    )
    q, k, v = (x.astype(jnp.bfloat16) for x in (q * q.shape[3] ** -0.5, k, v))
    return jax.vmap(kernel)(q, k, v, ids)
