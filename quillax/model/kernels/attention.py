"""Masked attention with grouped key and value heads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from quillax.batch import PADDING, Tokens
from quillax.model.kernels.matmul import Matmul, by_cache

Queries = Float[Array, "batch heads queries size"]
Keys = Float[Array, "batch kv_heads keys size"]

Bias = jax.tree_util.Partial
"""A function from distances to what the scores gain. Its arrays are [batch, heads, queries, n]."""

QUERY_BLOCK = 128
MAX_BLOCKS = 8


class Places(NamedTuple):
    """Where tokens stand, as `Tokens` describes. A batch axis of 1 stands for every row."""

    positions: Int[Array, "#batch tokens"]
    segments: Int[Array, "batch tokens"] | None = None
    trunks: Int[Array, "batch tokens"] | None = None

    @classmethod
    def of(cls, tokens: Tokens) -> "Places":
        counted = jnp.arange(tokens.ids.shape[1])[None]
        positions = counted if tokens.positions is None else tokens.positions
        return cls(positions, tokens.segments, tokens.trunks)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """Who may attend to whom."""

    queries: Places
    keys: Places
    is_causal: bool = field(default=True, metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})
    is_plain: bool = field(default=False, metadata={"static": True})
    """Each row is one whole sequence, so a kernel can work the mask out for itself."""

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
        if queries.trunks is not None:
            visible |= queries.trunks[:, :, None] == keys.segments[:, None, :]
        return allowed & visible


Attend = Callable[[Queries, Keys, Keys, Mask, Bias | None], Queries]


def shares(q: Queries, k: Keys, mask: Mask, bias: Bias | None, matmul: Matmul) -> Array:
    """softmax(q k^T / sqrt(size) + bias) over the allowed keys: [batch, kv_heads, -1, keys].

    Heads that share keys lie end to end and go through one product, so no key is copied.
    """
    batch, heads, _, size = q.shape
    scores = matmul((q * size**-0.5).reshape(batch, k.shape[1], -1, size), k).astype(jnp.float32)
    if bias is not None:
        scores += bias(mask.distances()).reshape(scores.shape)
    allowed = jnp.tile(mask.allowed(), (1, heads // k.shape[1], 1))[:, None]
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
    """Each query's mean of the values, weighted by its `shares`."""
    weights = shares(q, k, mask, bias, matmul)
    return (by_cache(weights, v) if cached else matmul(weights, v, "mk,kn")).reshape(q.shape)


def block_size(length: int) -> int:
    return max(QUERY_BLOCK, -(-length // MAX_BLOCKS))


def blocked(attend: Attend, q: Queries, k: Keys, v: Keys, mask: Mask, bias: Bias | None) -> Queries:
    """For causal keys in the queries' order: each block of queries skips all later keys."""
    length = q.shape[2]
    block = block_size(length)

    def part(start: int) -> Queries:
        rows, seen = slice(start, start + block), slice(start + block)
        cuts = (lambda x, *_: x[:, :, rows]), (lambda x, *_: x[:, :, seen])
        return _attend_to_parts(attend, *cuts, q, k, v, mask, bias)

    return jnp.concatenate([part(start) for start in range(0, length, block)], axis=2)


class Band(NamedTuple):
    """A block of queries sees its own block of keys, and so many before and after."""

    block: int
    before: int
    after: int

    @classmethod
    def of(cls, window: int, is_causal: bool) -> "Band":
        block = 32 * -(-window // 128)
        reach = -(-(window - 1) // block)
        return cls(block, reach, 0 if is_causal else reach)

    @property
    def keys(self) -> int:
        return (self.before + 1 + self.after) * self.block


def is_narrow(mask: Mask) -> bool:
    """Whether `banded` applies and saves work. A trunk may lie any way back in its row."""
    if not mask.window or mask.queries.trunks is not None:
        return False
    return 2 * Band.of(mask.window, mask.is_causal).keys <= mask.keys.positions.shape[1]


def banded(
    attend: Attend, q: Queries, k: Keys, v: Keys, mask: Mask, bias: Bias | None, first: Any = 0
) -> Queries:
    """For a window, in time and memory that are linear in the length.

    Each block of queries becomes a row of the batch, with the keys that it can see. The queries
    stand at the keys from `first` on.
    """
    assert mask.window
    block, before, after = Band.of(mask.window, mask.is_causal)
    batch, heads, length, _ = q.shape
    count, spare = -(-length // block), -length % block

    def blocks(x: Array, fill: int, before: int = 0, after: int = 0, first: Any = 0) -> Array:
        x = jnp.broadcast_to(x, (batch, *x.shape[1:]))
        edges = (0, 0), (0, 0), (before * block, spare + after * block), (0, 0)
        x = jnp.pad(x, edges, constant_values=fill)
        x = jax.lax.dynamic_slice_in_dim(x, first, (before + count + after) * block, axis=2)
        x = x.reshape(*x.shape[:2], -1, block, x.shape[3]).swapaxes(1, 2)
        x = jnp.concatenate([x[:, n : n + count] for n in range(before + 1 + after)], axis=3)
        return x.reshape(batch * count, *x.shape[2:])

    def bands(x: Array, fill: int) -> Array:
        return blocks(x, fill, before, after, first)

    y = _attend_to_parts(attend, blocks, bands, q, k, v, mask, bias)
    y = y.reshape(batch, count, heads, block, -1).swapaxes(1, 2)
    return y.reshape(batch, heads, count * block, -1)[:, :, :length]


def _attend_to_parts(
    attend: Attend,
    of_queries: Callable[[Array, int], Array],
    of_keys: Callable[[Array, int], Array],
    q: Queries,
    k: Keys,
    v: Keys,
    mask: Mask,
    bias: Bias | None,
) -> Queries:
    """Each function cuts an array of [batch, heads, tokens, n], and is told what to pad it with."""

    def cut(function: Callable[[Array, int], Array], places: Places) -> Places:
        return jax.tree.map(lambda x: function(x[:, None, :, None], PADDING)[:, 0, :, 0], places)

    mask = replace(mask, queries=cut(of_queries, mask.queries), keys=cut(of_keys, mask.keys))
    q, bias = jax.tree.map(lambda x: of_queries(x, 0), (q, bias))
    return attend(q, of_keys(k, 0), of_keys(v, 0), mask, bias)
