"""The five switches of the speedrun preset, which reach a loss sooner at small sizes.

`key_shift`, `value_embeddings` and `attention_gate` change attention. `bigrams` and `matches` add
to the embeddings.
"""

import math
from dataclasses import replace

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from quillax.config import ModelConfig
from quillax.model.kernels import Mask, TokenLayout
from quillax.model.layers import HiddenStates, Part, hash32
from quillax.model.mixers import Context
from quillax.model.mixers.attention import SelfAttention
from quillax.model.positions import Heads

Ids = Int[Array, "batch tokens"]

GATE_CHANNELS = 16
NGRAM_GAIN = 0.3
LONGEST_MATCH = 4
FURTHEST_MATCH = 1024


def changes_attention(config: ModelConfig) -> bool:
    return config.key_shift or config.value_embeddings or config.attention_gate


class SpeedrunAttention(SelfAttention):
    """Self-attention, with whichever of the three switches are on."""

    @nn.nowrap
    def values(self, x: HiddenStates, context: Context) -> Heads:
        if context.value_embeddings is not None:
            gain = self.weight("value_gain", {"channels": self.config.width}, mean=1.0)
            x += context.value_embeddings * gain
        return super().values(x, context)

    @nn.nowrap
    def attend(
        self, x: HiddenStates, q: Heads, k: Heads, v: Heads, mask: Mask, *, cached: bool
    ) -> Heads:
        if self.config.key_shift:
            k = _shifted_keys(k, mask.keys)
        heads = super().attend(x, q, k, v, mask, cached=cached)
        return heads * self._gates(x) if self.config.attention_gate else heads

    def _gates(self, x: HiddenStates) -> Heads:
        """A factor from 0 to 2 for each head and token, so that a head can add nothing."""
        x = x[..., :GATE_CHANNELS]
        weight = self.weight("gate", {"heads": self.config.heads, "channels": x.shape[2]})
        return 2 * nn.sigmoid(jnp.einsum("bsc,hc->bhs", x, weight, precision="highest"))[..., None]


def _shifted_keys(keys: Heads, layout: TokenLayout) -> Heads:
    """Each key, with RoPE's low-frequency channels taken from the token before.

    One head can then be an induction head, which otherwise takes two layers (Olsson et al. 2022).
    """
    size = keys.shape[3]
    half = math.ceil(size / 2)  # Each half of a head runs from high frequencies to low.
    frequency_index = jnp.arange(size) % half
    is_low_frequency = frequency_index >= size // 4  # The lower half of the frequencies.
    return jnp.where(is_low_frequency, _previous(keys, layout), keys)


class NgramEmbeddings(Part):
    """Embeddings of the latest bigram, and of the token that an n-gram match predicts.

    A match is an earlier occurrence of the latest tokens, up to `LONGEST_MATCH` of them. As in
    attention, the queries are the new tokens, and the keys are all the tokens that they can see.
    """

    @nn.compact
    def __call__(
        self, ids: Ids, mask: Mask, cached_ids: Ids | None, table_shape: dict[str, int]
    ) -> HiddenStates:
        """What to add to the token embeddings. `cached_ids` already holds `ids`."""
        config = self.config
        # key_ngrams[n] is the id n tokens before each key, plus 1, so that 0 can mean no token.
        key_ngrams = [(ids if cached_ids is None else cached_ids) + 1]
        for _ in range(LONGEST_MATCH if config.matches else 1):
            key_ngrams.append(_previous_ids(key_ngrams[-1], mask.keys))
        query_ngrams = key_ngrams
        if cached_ids is not None:
            slots = mask.queries.positions % cached_ids.shape[1]
            query_ngrams = [jnp.take_along_axis(each, slots, axis=1) for each in key_ngrams]

        added = jnp.zeros(())
        if config.bigrams:
            shape = {"bigrams": config.bigrams, "width": config.width}
            bigram = hash32(hash32(jnp.uint32(ids)) + jnp.uint32(query_ngrams[1])) % config.bigrams
            added += self.weight("bigram_embedding", shape, role="embedding")[bigram]
        if config.matches:
            # A ring-buffer cache has forgotten what came before its window.
            reach = min(config.window or config.context, config.context, FURTHEST_MATCH)
            # The tokens that a match compares lie before its key, and must be in reach too.
            in_reach = replace(mask, window=max(1, reach - LONGEST_MATCH))
            length, next_id = _longest_match(query_ngrams, key_ngrams, in_reach)
            table = self.weight("match_embedding", table_shape, role="embedding")
            embedded = self.kernels.lookup(table, next_id)
            by_length = {"lengths": LONGEST_MATCH + 1, "channels": config.width}
            gain = self.weight("match_gain", by_length, mean=1.0)[length]
            gain = jnp.where(length[..., None] > 0, gain, 0)
            added += gain * embedded + self.weight("match_bias", by_length)[length]
        return NGRAM_GAIN * added


def _longest_match(query_ngrams: list[Ids], key_ngrams: list[Ids], mask: Mask) -> tuple[Ids, Ids]:
    """How many of each query's latest tokens came before, and the token that followed them then.

    The longest match wins, and of those the nearest.
    """
    agrees = mask.allowed()
    lengths = jnp.zeros((), jnp.int32)
    # A key is the token after a match, so the comparison starts one token before it.
    for latest, earlier in zip(query_ngrams, key_ngrams[1:], strict=False):
        agrees &= (latest[:, :, None] == earlier[:, None]) & (earlier[:, None] > 0)
        lengths += agrees.astype(jnp.int32)
    # Pack both criteria into one integer, so that one maximum orders by length and then nearness:
    # rank = length * FURTHEST_MATCH + (FURTHEST_MATCH - 1 - distance).
    ranks = jnp.where(lengths > 0, (lengths + 1) * FURTHEST_MATCH - 1 - mask.distances(), 0)
    best = ranks.max(axis=2, keepdims=True)
    next_id = jnp.where(ranks == best, key_ngrams[0][:, None] - 1, 0).max(axis=2)
    return best[..., 0] // FURTHEST_MATCH, next_id


def _previous_ids(ids: Ids, layout: TokenLayout) -> Ids:
    as_one_head = ids[:, None, :, None]
    return _previous(as_one_head, layout)[:, 0, :, 0]


def _previous(x: Shaped[Array, "batch heads tokens n"], layout: TokenLayout) -> Array:
    """`x` at the token before, and zero for the first of a sequence."""
    positions, segments, prefix_segments = layout
    if prefix_segments is None:
        follows = (positions > 0) & (jnp.roll(positions, 1, axis=1) == positions - 1)
        if segments is not None:
            follows &= jnp.roll(segments, 1, axis=1) == segments
        before = jnp.roll(x, 1, axis=2)
    else:  # Continuations share a prefix, so the token before may lie anywhere in the row.
        mask = Mask(layout, layout)
        is_before = mask.allowed() & (mask.distances() == 1)
        follows = is_before.any(axis=2)
        before = jnp.take_along_axis(x, is_before.argmax(axis=2)[:, None, :, None], axis=2)
    return jnp.where(follows[:, None, :, None], before, 0)
