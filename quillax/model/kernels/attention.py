"""Masked attention with grouped key and value heads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from quillax.model.kernels.matmul import Matmul, untransposed

Queries = Float[Array, "batch heads queries size"]
Keys = Float[Array, "batch kv_heads keys size"]

QUERY_BLOCK = 128
MAX_BLOCKS = 8


class Mask(NamedTuple):
    """Who may attend to whom. A batch axis of 1 stands for every row."""

    query_positions: Int[Array, "#batch queries"]
    key_positions: Int[Array, "#batch keys"]
    query_segments: Int[Array, "batch queries"] | None = None
    key_segments: Int[Array, "batch keys"] | None = None
    query_trunks: Int[Array, "batch queries"] | None = None

    def allowed(self, window: int | None = None) -> Bool[Array, "#batch queries keys"]:
        queries, keys = self.query_positions[:, :, None], self.key_positions[:, None, :]
        allowed = (keys <= queries) & (keys >= 0)
        if window:
            allowed &= keys > queries - window
        if self.query_segments is None or self.key_segments is None:
            return allowed
        visible = self.query_segments[:, :, None] == self.key_segments[:, None, :]
        if self.query_trunks is not None:
            visible |= self.query_trunks[:, :, None] == self.key_segments[:, None, :]
        return allowed & visible


def reference(
    q: Queries, k: Keys, v: Keys, allowed: Array, matmul: Matmul, *, cached: bool = False
) -> Queries:
    """softmax(q k^T / sqrt(size)) v, over the allowed keys."""
    batch, heads, queries, size = q.shape
    kv_heads = k.shape[1]
    # Heads that share keys go through one product, so no key is copied.
    grouped = (q * size**-0.5).reshape(batch, kv_heads, -1, size)
    allowed = jnp.tile(allowed, (1, heads // kv_heads, 1))[:, None]
    scores = jnp.where(allowed, matmul(grouped, k).astype(jnp.float32), -1e30)
    shares = jax.nn.softmax(scores)
    mixed = untransposed(shares, v) if cached else matmul(shares, v.mT)
    return mixed.reshape(batch, heads, queries, size)


def block_size(length: int) -> int:
    return max(QUERY_BLOCK, -(-length // MAX_BLOCKS))


def blocked(q: Queries, k: Keys, v: Keys, allowed: Array, matmul: Matmul) -> Queries:
    """For keys in the queries' order: each block of queries skips all later keys."""
    length = q.shape[2]
    block = block_size(length)
    outputs = []
    for start in range(0, length, block):
        rows, seen = slice(start, start + block), slice(start + block)
        visible = allowed[:, rows, seen]
        outputs.append(reference(q[:, :, rows], k[:, :, seen], v[:, :, seen], visible, matmul))
    return jnp.concatenate(outputs, axis=2)


def cudnn(q: Queries, k: Keys, v: Keys, allowed: Array | None) -> Queries:
    """cuDNN's flash attention. With no `allowed` it is causal, and skips masked blocks."""
    q, k, v = (x.astype(jnp.bfloat16).swapaxes(1, 2) for x in (q, k, v))
    mask = None if allowed is None else allowed[:, None]
    output = jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=allowed is None, implementation="cudnn"
    )
    return output.swapaxes(1, 2)
