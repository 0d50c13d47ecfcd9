"""How an encoder-decoder's target sees its source.

In a cache the two share their slots: the source comes first, and the target's positions count on
from there. So generation treats a source as it does any prompt.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from quillax.batch import PADDING, Tokens
from quillax.model.cache import Cache, with_places
from quillax.model.kernels import Mask, Places
from quillax.model.layers import Stream

_SOURCE, _TARGET = 0, 1


class Source(NamedTuple):
    """The encoder's output and its positions, unless a cache already has their keys and values."""

    states: Stream | None
    positions: Int[Array, "#batch source"]
    mask: Mask


def paired(
    tokens: Tokens, states: Stream | None, cache: Cache | None
) -> tuple[Array, Mask, Source]:
    """The target's positions from its own start, its mask on itself, and its source."""
    own, theirs = Places.of(tokens), Places.of(tokens.source or tokens)
    if cache is None:
        across = Mask(own, theirs, is_causal=False)
        return own.positions, Mask(own, own), Source(states, theirs.positions, across)

    def as_part(places: Places, segment: int) -> Places:
        return Places(places.positions, jnp.full_like(places.positions, segment))

    slots = cache.places if states is None else with_places(cache.places, as_part(theirs, _SOURCE))
    slots = with_places(slots, as_part(own, _TARGET))
    across = Mask(as_part(own, _SOURCE), slots)
    positions = jnp.maximum(PADDING, own.positions - across.allowed().sum(axis=2))
    return positions, Mask(as_part(own, _TARGET), slots), Source(states, theirs.positions, across)
