"""How an encoder-decoder's target sees its source: cross-attention.

In a cache the two share their slots: the source comes first, and the target's positions count on
from there. So generation treats a source as it does any prompt.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from quillax.batch import PADDING, Tokens
from quillax.model.block import Block
from quillax.model.cache import Cache
from quillax.model.kernels import Mask, TokenLayout
from quillax.model.kv_cache import KVCache, updated_layout
from quillax.model.layers import HiddenStates, Part
from quillax.model.mixers import Context
from quillax.model.mixers.attention import merge_heads, split_heads
from quillax.model.positions import Rotate

_SOURCE_SEGMENT, _TARGET_SEGMENT = 0, 1


class EncodedSource(NamedTuple):
    encoder_output: HiddenStates | None
    """None if a cache already has its keys and values."""
    positions: Int[Array, "#batch source"]
    mask: Mask
    """Which tokens of the source each token of the target attends to."""


class DecoderBlock(Block):
    """A block with cross-attention between its mixer and its MLP."""

    @nn.compact
    def __call__(
        self,
        x: HiddenStates,
        mask: Mask,
        rotate: Rotate,
        cache: KVCache | None = None,
        dropout_keys: Array | None = None,
        **inputs: Any,
    ) -> tuple[HiddenStates, KVCache | None]:
        source = inputs.pop("source")
        context = Context(mask, rotate, is_cached=cache is not None, **inputs)
        x, cache = self.mix(x, context, cache, dropout_keys)

        cross_attention = CrossAttention(self.config, self.kernels, name="cross")
        y, cache = cross_attention(self.pre_norm("cross", x), source, cache)
        x = self.post_norm("cross", x + self.dropout(y, dropout_keys, site=2))

        return self.feed_forward(x, context, dropout_keys), cache


class CrossAttention(Part):
    """Queries from the target, and keys and values from the encoded source."""

    @nn.compact
    def __call__(
        self, x: HiddenStates, source: EncodedSource, cache: KVCache | None
    ) -> tuple[HiddenStates, KVCache | None]:
        if source.encoder_output is not None:
            k = split_heads(self, "key", source.encoder_output)
            v = split_heads(self, "value", source.encoder_output)
            if cache is not None:
                cache = cache.written(k, v, source.positions)
        if cache is not None:
            k, v = cache
        q = split_heads(self, "query", x)
        heads = self.kernels.attention(q, k, v, source.mask, cached=cache is not None)
        return merge_heads(self, heads), cache


def decoder_inputs(
    tokens: Tokens, encoder_output: HiddenStates | None, cache: Cache | None
) -> tuple[Int[Array, "#batch sequence"], Mask, EncodedSource]:
    """The target's positions from its own start, its self-attention mask, and its source."""
    target = TokenLayout.of(tokens)
    source = TokenLayout.of(tokens.source or tokens)  # Unused once the source is in the cache.
    if cache is None:
        cross_mask = Mask(target, source, is_causal=False)
        encoded = EncodedSource(encoder_output, source.positions, cross_mask)
        return target.positions, Mask(target, target), encoded

    def in_segment(layout: TokenLayout, segment: int) -> TokenLayout:
        return TokenLayout(layout.positions, jnp.full_like(layout.positions, segment))

    slots = cache.layout
    if encoder_output is not None:
        slots = updated_layout(slots, in_segment(source, _SOURCE_SEGMENT))
    slots = updated_layout(slots, in_segment(target, _TARGET_SEGMENT))
    # A query sees only its own segment, so giving it the source's selects the source's slots.
    cross_mask = Mask(in_segment(target, _SOURCE_SEGMENT), slots)
    source_length = cross_mask.allowed().sum(axis=2)  # A query sees every token of its source.
    positions = jnp.maximum(PADDING, target.positions - source_length)
    mask = Mask(in_segment(target, _TARGET_SEGMENT), slots)
    return positions, mask, EncodedSource(encoder_output, source.positions, cross_mask)
