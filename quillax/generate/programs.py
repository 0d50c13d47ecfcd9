"""The two compiled programs of generation: prefill, and the decoding loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from quillax.batch import PADDING, Tokens
from quillax.generate.sampling import Rule, sample
from quillax.model import Cache, Params, Transformer

MAX_BURST = 64
NO_TOKEN = -1


class Rows(NamedTuple):
    """Each slot's newest token, which is not in the cache yet, and what is asked of the slot."""

    token: Int[Array, " rows"]
    position: Int[Array, " rows"]
    remaining: Int[Array, " rows"]
    stops: Bool[Array, " rows"]
    rule: Rule


class Vocabulary(NamedTuple):
    allowed: Bool[Array, " vocabulary"]
    is_end: Bool[Array, " vocabulary"]


def prefill(model: Transformer, params: Params, cache: Cache, row: Array, chunk: Tokens) -> Cache:
    """Put a chunk of one prompt into its row of the cache."""
    own = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, row), cache)
    _, own = model.forward(params, chunk, own)
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, row, 0), cache, own
    )


def decode(
    model: Transformer,
    params: Params,
    cache: Cache,
    rows: Rows,
    vocabulary: Vocabulary,
    steps: Array,
) -> tuple[Cache, Int[Array, "burst rows"]]:
    """Make up to `steps` tokens a row without returning to the host. Ends when any row does."""
    active = rows.remaining > 0

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        index, _, cache, token, made = state
        positions = jnp.where(active, rows.position + index, PADDING)
        hidden, cache = model.forward(params, Tokens(token[:, None], positions[:, None]), cache)
        logits = jnp.where(vocabulary.allowed, model.logits(params, hidden)[:, 0], -jnp.inf)
        token = sample(logits, rows.rule, positions)
        ended = (rows.stops & vocabulary.is_end[token]) | (index + 1 == rows.remaining)
        return index + 1, jnp.any(active & ended), cache, token, made.at[index].set(token)

    made = jnp.full((MAX_BURST, len(active)), NO_TOKEN)
    start = jnp.int32(0), jnp.bool(False), cache, rows.token, made
    *_, cache, _, made = jax.lax.while_loop(lambda s: (s[0] < steps) & ~s[1], step, start)
    return cache, made
