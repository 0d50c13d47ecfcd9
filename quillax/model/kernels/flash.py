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
    """For keys in the queries' order, in whole tiles, and with no shared prefixes."""
    from jax.experimental.pallas.ops.tpu import splash_attention

    shape = q.shape[2], k.shape[2]
    pattern: Any = (
        splash_attention.CausalMask(shape) if mask.is_causal else splash_attention.FullMask(shape)
    )
    if mask.window:
        reach = mask.window - 1
        pattern = splash_attention.LocalMask(
            shape, (reach, 0 if mask.is_causal else reach), offset=0
        )
    rows, columns = (math.gcd(SPLASH_BLOCK, length) for length in shape)
    sizes = splash_attention.BlockSizes(
        block_q=rows,
        block_kv=columns,
        block_kv_compute=columns,
        block_q_dkv=rows,
        block_kv_dkv=columns,
        block_kv_dkv_compute=columns,
        block_q_dq=rows,
        block_kv_dq=columns,
    )
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([pattern] * q.shape[1]),
        block_sizes=sizes,
        interpret=interpret,
    )

    def segment_ids(layout: TokenLayout) -> jax.Array:
        segments = 0 if layout.segments is None else layout.segments
        ids = jnp.where(layout.positions == PADDING, -1, segments)  # Padding is a segment apart.
        return jnp.broadcast_to(ids, (len(q), ids.shape[1])).astype(jnp.int32)

    ids = None
    if not mask.is_unpacked:
        ids = splash_attention.SegmentIds(segment_ids(mask.queries), segment_ids(mask.keys))
    q, k, v = (x.astype(jnp.bfloat16) for x in (q * q.shape[3] ** -0.5, k, v))
    return jax.vmap(kernel)(q, k, v, ids)
