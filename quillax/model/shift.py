"""A short cut to the token before, which attention alone is slow to learn."""

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from quillax.model.kernels import Mask, Places
from quillax.model.positions import Heads


def shifted_keys(keys: Heads, places: Places) -> Heads:
    """With RoPE's slow channels from the token before, one head can find what followed a token.

    That otherwise takes two layers (Olsson et al. 2022).
    """
    size = keys.shape[3]
    is_slow = jnp.arange(size) % -(-size // 2) >= size // 4
    return jnp.where(is_slow, previous(keys, places), keys)


def previous(x: Shaped[Array, "batch heads tokens n"], places: Places) -> Array:
    """What the token before has, and zero for the first of a sequence."""
    positions, segments, trunks = places
    if trunks is None:
        follows = (positions > 0) & (jnp.roll(positions, 1, axis=1) == positions - 1)
        if segments is not None:
            follows &= jnp.roll(segments, 1, axis=1) == segments
        before = jnp.roll(x, 1, axis=2)
    else:  # An ending's first token lies apart from the one that it follows.
        mask = Mask(places, places)
        is_before = mask.allowed() & (mask.distances() == 1)
        follows = is_before.any(axis=2)
        before = jnp.take_along_axis(x, is_before.argmax(axis=2)[:, None, :, None], axis=2)
    return jnp.where(follows[:, None, :, None], before, 0)
