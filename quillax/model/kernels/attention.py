"""Masked grouped-query attention: the formula, and ways to skip masked blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from quillax.batch import PADDING, Tokens
from quillax.model.kernels.matmul import Matmul, einsum, in_cache_dtype

Queries = Float[Array, "batch heads queries head_dim"]
Keys = Float[Array, "batch kv_heads keys head_dim"]

Bias = jax.tree_util.Partial
"""A function from query-key distances to a bias on the scores.

It is a pytree, whose leaves are the arguments already bound, such as ALiBi's slopes. They have the
shape [batch, heads, queries, any], so that kernels can slice and shard them like the queries.
"""

QUERY_BLOCK = 128
MAX_BLOCKS = 8


class TokenLayout(NamedTuple):
    """The positions and segments of `Tokens`. A batch axis of 1 is broadcast."""

    positions: Int[Array, "#batch tokens"]
    segments: Int[Array, "batch tokens"] | None = None
    """Which of a row's packed sequences each token is in. It attends within that one."""
    prefix_segments: Int[Array, "batch tokens"] | None = None
    """A second segment that each token attends to: a prefix that several continuations share."""

    @classmethod
    def of(cls, tokens: Tokens) -> "TokenLayout":
        counted = jnp.arange(tokens.ids.shape[1])[None]
        positions = counted if tokens.positions is None else tokens.positions
        return cls(*jax.tree.map(jnp.asarray, (positions, tokens.segments, tokens.prefix_segments)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """Which keys each query may attend to."""

    queries: TokenLayout
    keys: TokenLayout
    is_causal: bool = field(default=True, metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})
    is_unpacked: bool = field(default=False, metadata={"static": True})
    """Each row is one whole, unpadded sequence, so a kernel can work the mask out for itself."""

    def distances(self) -> Int[Array, "#batch queries keys"]:
        return self.queries.positions[:, :, None] - self.keys.positions[:, None, :]

    def allowed(self) -> Bool[Array, "#batch queries keys"]:
        queries, keys, distances = self.queries, self.keys, self.distances()
        allowed = jnp.broadcast_to(keys.positions[:, None, :] != PADDING, distances.shape)
        if self.is_causal:
            allowed &= distances >= 0
        if self.window:
            allowed &= jnp.abs(distances) < self.window
        if queries.segments is None or keys.segments is None:
            return allowed
        visible = queries.segments[:, :, None] == keys.segments[:, None, :]
        if queries.prefix_segments is not None:
            visible |= queries.prefix_segments[:, :, None] == keys.segments[:, None, :]
        return allowed & visible


Attend = Callable[[Queries, Keys, Keys, Mask, Bias | None], Queries]


def attention_weights(
    q: Queries, k: Keys, mask: Mask, bias: Bias | None, matmul: Matmul
) -> Float[Array, "batch kv_heads grouped_queries keys"]:
    """softmax(q k^T / sqrt(head_dim) + bias) over the allowed keys.

    For grouped-query attention, the heads of a group are joined along the query axis, so that no
    key is copied.
    """
    (batch, heads, _, head_dim), kv_heads = q.shape, k.shape[1]
    q = (q * head_dim**-0.5).reshape(batch, kv_heads, -1, head_dim)
    scores = einsum("bhqd,bhkd->bhqk", q, k, matmul).astype(jnp.float32)
    if bias is not None:
        scores += bias(mask.distances()).reshape(scores.shape)
    allowed = jnp.tile(mask.allowed(), (1, heads // kv_heads, 1))[:, None]
    return jax.nn.softmax(jnp.where(allowed, scores, -1e30))


def reference(
    q: Queries,
    k: Keys,
    v: Keys,
    mask: Mask,
    bias: Bias | None,
    matmul: Matmul,
    cached: bool = False,
) -> Queries:
    """Each query's weighted mean of the values."""
    weights = attention_weights(q, k, mask, bias, matmul)
    y = einsum("bhqk,bhkd->bhqd", weights, v, in_cache_dtype if cached else matmul)
    return y.reshape(q.shape)


def block_size(length: int) -> int:
    return max(QUERY_BLOCK, math.ceil(length / MAX_BLOCKS))


def blocked(attend: Attend, q: Queries, k: Keys, v: Keys, mask: Mask, bias: Bias | None) -> Queries:
    """For causal keys in the queries' order: each block of queries skips all later keys."""
    length = q.shape[2]
    block = block_size(length)

    def attend_block(start: int) -> Queries:
        def cut_queries(x: Array, fill: int) -> Array:
            return x[:, :, start : start + block]

        def cut_keys(x: Array, fill: int) -> Array:
            return x[:, :, : start + block]

        return _cut_and_attend(attend, cut_queries, cut_keys, q, k, v, mask, bias)

    return jnp.concatenate([attend_block(start) for start in range(0, length, block)], axis=2)


class Band(NamedTuple):
    """A block of queries sees its own block of keys, and `before` and `after` more blocks."""

    block: int
    before: int
    after: int

    @classmethod
    def of(cls, window: int, is_causal: bool) -> "Band":
        block = 32 * math.ceil(window / 128)  # A quarter of the window, rounded up to 32s.
        reach = math.ceil((window - 1) / block)
        return cls(block, reach, 0 if is_causal else reach)

    @property
    def key_count(self) -> int:
        return (self.before + 1 + self.after) * self.block


def has_narrow_window(mask: Mask) -> bool:
    """Whether `banded` applies and saves work. A shared prefix may lie outside any band."""
    if not mask.window or mask.queries.prefix_segments is not None:
        return False
    return 2 * Band.of(mask.window, mask.is_causal).key_count <= mask.keys.positions.shape[1]


def banded(
    attend: Attend,
    q: Queries,
    k: Keys,
    v: Keys,
    mask: Mask,
    bias: Bias | None,
    query_offset: Array | int = 0,
) -> Queries:
    """For a window, in time and memory that are linear in the length.

    Each block of queries becomes a row of the batch, with the keys that it can see. `query_offset`
    is the index among the keys of the first query.
    """
    assert mask.window
    band = Band.of(mask.window, mask.is_causal)
    block = band.block
    batch, heads, length, _ = q.shape
    count = math.ceil(length / block)
    padding = count * block - length

    def blocks_as_rows(x: Array, fill: int, before: int, after: int, offset: Array | int) -> Array:
        """[batch, heads, tokens, n] -> [batch * count, heads, (before + 1 + after) * block, n]."""
        x = jnp.broadcast_to(x, (batch, *x.shape[1:]))
        edges = (0, 0), (0, 0), (before * block, padding + after * block), (0, 0)
        x = jnp.pad(x, edges, constant_values=fill)
        x = jax.lax.dynamic_slice_in_dim(x, offset, (before + count + after) * block, axis=2)
        # [batch, blocks, heads, block, n]
        blocks = x.reshape(*x.shape[:2], -1, block, x.shape[3]).swapaxes(1, 2)
        neighbours = [blocks[:, shift : shift + count] for shift in range(before + 1 + after)]
        bands = jnp.concatenate(neighbours, axis=3)
        return bands.reshape(batch * count, *bands.shape[2:])

    def cut_queries(x: Array, fill: int) -> Array:
        return blocks_as_rows(x, fill, before=0, after=0, offset=0)

    def cut_keys(x: Array, fill: int) -> Array:
        return blocks_as_rows(x, fill, band.before, band.after, query_offset)

    y = _cut_and_attend(attend, cut_queries, cut_keys, q, k, v, mask, bias)
    y = y.reshape(batch, count, heads, block, -1).swapaxes(1, 2)
    return y.reshape(batch, heads, count * block, -1)[:, :, :length]


def _cut_and_attend(
    attend: Attend,
    cut_queries: Callable[[Array, int], Array],
    cut_keys: Callable[[Array, int], Array],
    q: Queries,
    k: Keys,
    v: Keys,
    mask: Mask,
    bias: Bias | None,
) -> Queries:
    """`cut_*(x, fill)` cuts [batch, heads, tokens, n] along its tokens, padding with `fill`."""

    def cut_layout(cut: Callable[[Array, int], Array], layout: TokenLayout) -> TokenLayout:
        return jax.tree.map(lambda x: cut(x[:, None, :, None], PADDING)[:, 0, :, 0], layout)

    mask = replace(
        mask, queries=cut_layout(cut_queries, mask.queries), keys=cut_layout(cut_keys, mask.keys)
    )
    q, bias = jax.tree.map(lambda x: cut_queries(x, 0), (q, bias))
    return attend(q, cut_keys(k, 0), cut_keys(v, 0), mask, bias)
