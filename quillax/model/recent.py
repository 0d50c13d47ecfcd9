"""Embeddings that look up the latest few tokens, which spares the blocks from learning to."""

from dataclasses import replace

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from quillax.model.kernels import Mask
from quillax.model.layers import Part, Stream, hashed
from quillax.model.shift import previous

Ids = Int[Array, "batch tokens"]

GAIN = 0.3
LONGEST_MATCH, FURTHEST_MATCH = 4, 1024


class Recent(Part):
    @nn.compact
    def __call__(self, ids: Ids, mask: Mask, cached: Ids | None, table: dict[str, int]) -> Stream:
        """What to add to the embeddings, whose shape is `table`. `cached` already holds `ids`."""
        config = self.config
        # For each key, the ids so many tokens back, counted from 1 so that 0 is none.
        back = [(ids if cached is None else cached) + 1]
        for _ in range(LONGEST_MATCH if config.matches else 1):
            back.append(previous(back[-1][:, None, :, None], mask.keys)[:, 0, :, 0])
        slots = mask.queries.positions % back[0].shape[1]
        own = back if cached is None else [jnp.take_along_axis(x, slots, axis=1) for x in back]

        added = jnp.zeros(())
        if config.bigrams:
            pairs = self.weight(
                "bigram_embedding",
                {"bigrams": config.bigrams, "width": config.width},
                role="embedding",
            )
            added += pairs[hashed(hashed(jnp.uint32(ids)) + jnp.uint32(own[1])) % config.bigrams]
        if config.matches:
            # A cache that rolls has forgotten what came before its window.
            reach = min(config.window or config.context, config.context, FURTHEST_MATCH)
            length, follower = _matched(
                own, back, replace(mask, window=max(1, reach - LONGEST_MATCH))
            )
            lengths = {"lengths": LONGEST_MATCH + 1, "channels": config.width}
            followers = self.kernels.lookup(
                self.weight("match_embedding", table, role="embedding"), follower
            )
            trust = self.weight("match_gain", lengths, mean=1.0)[length] * (length > 0)[..., None]
            added += trust * followers + self.weight("match_bias", lengths)[length]
        return GAIN * added


def _matched(own: list[Ids], back: list[Ids], mask: Mask) -> tuple[Ids, Ids]:
    """How many of each query's latest tokens came before, and the token that followed them then.

    The longest match wins, and of those the nearest.
    """
    agrees, lengths = mask.allowed(), jnp.zeros((), jnp.int32)
    for latest, earlier in zip(own, back[1:], strict=False):
        agrees &= (latest[:, :, None] == earlier[:, None]) & (earlier[:, None] > 0)
        lengths += agrees
    ranks = jnp.where(lengths > 0, (lengths + 1) * FURTHEST_MATCH - 1 - mask.distances(), 0)
    best = ranks.max(axis=2, keepdims=True)
    follower = jnp.where(ranks == best, back[0][:, None] - 1, 0).max(axis=2)
    return best[..., 0] // FURTHEST_MATCH, follower
