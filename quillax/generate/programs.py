"""The compiled programs of generation: prefill, the decoding loop, and a step of beam search."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from quillax.batch import PADDING, Tokens
from quillax.generate.caches import Caches
from quillax.generate.options import MAX_ALTERNATIVES
from quillax.generate.sampling import Logits, Penalties, SamplingParameters, penalised, sample
from quillax.model import Cache, Params, Transformer
from quillax.model.checks import check_decoding
from quillax.model.kernels import JIT_CACHE_SIZE
from quillax.tokenizers.tokenizer import Tokenizer

MAX_DECODE_STEPS = 64
NO_TOKEN = -1


class RowInputs(NamedTuple):
    """Each row's tokens, and its request's settings."""

    history: Int[Array, "rows length"]
    history_start: Int[Array, " rows"]
    """The position of the history's first token."""
    position: Int[Array, " rows"]
    """The position of the latest token, which is not cached yet."""
    remaining: Int[Array, " rows"]
    stops_at_eos: Bool[Array, " rows"]
    wants_logprobs: Bool[Array, " rows"]
    penalties: Penalties
    parameters: SamplingParameters


class Vocabulary(NamedTuple):
    """Which ids may be generated, and which end a completion."""

    allowed: Bool[Array, " vocabulary"]
    is_end: Bool[Array, " vocabulary"]


class Scored(NamedTuple):
    """Tokens, their log-probabilities, and the likeliest alternatives to each."""

    ids: Int[Array, "*tokens"]
    logprobs: Float[Array, "*tokens"]
    top_ids: Int[Array, "*tokens alternatives"]
    top_logprobs: Float[Array, "*tokens alternatives"]

    def on_host(self, index: Any = ...) -> "Scored":
        """The tokens at `index`, as NumPy arrays."""
        return Scored._make(np.asarray(each)[index] for each in self)


class Programs:
    """The functions below, compiled on first use for each shape, and bound to a model."""

    def __init__(self, model: Transformer, tokenizer: Tokenizer, params: Params) -> None:
        check_decoding(model.config)
        self.tokenizer, self.config = tokenizer, model.config
        self.caches, jitted_prefill, jitted_decode, jitted_beam_step = _jitted(model)
        self.prefill = functools.partial(jitted_prefill, params)
        self.decode = functools.partial(jitted_decode, params)
        self.beam_step = functools.partial(jitted_beam_step, params)
        allowed = np.zeros(model.vocab_size, bool)
        is_end = np.zeros(model.vocab_size, bool)
        is_end[list(tokenizer.stop_ids)] = True
        allowed[: tokenizer.vocab_size] = tokenizer.can_be_generated
        self.vocabulary = Vocabulary(*jax.device_put((allowed | is_end, is_end)))

    def penalty_window(self, length: int) -> int:
        """The most tokens that penalties look at, with a cache of this length."""
        context = self.config.context
        return context if self.caches.is_ring_buffer(length) else min(context, length)


@functools.lru_cache(JIT_CACHE_SIZE)
def _jitted(model: Transformer) -> tuple[Caches, Any, Any, Any]:
    caches = Caches(model)
    if not caches.is_tensor_parallel:
        # As for a run's last sample: its rows are too few to split over the training mesh. With no
        # mesh, activations are not constrained, and the weights keep the sharding that they have.
        model = model.clone(kernels=replace(model.kernels, mesh=None))

    def jit(program: Any, *static: str) -> Any:
        return model.kernels.jit(
            functools.partial(program, model),
            decodes=True,
            donate_argnums=1,
            out_shardings=(caches.shardings, caches.replicated),
            static_argnames=static,
        )

    return caches, jit(prefill), jit(decode, "tokens_per_step"), jit(beam_step, "count")


def prefill(
    model: Transformer, params: Params, cache: Cache, chunk: Tokens, targets: Array | None = None
) -> tuple[Cache, Scored | None]:
    """Put a chunk of a prompt into a cache of one row, and score any targets."""
    hidden, cache = model.forward(params, chunk, cache)
    return cache, None if targets is None else _scored(model.logits(params, hidden)[0], targets)


class _DecodeState(NamedTuple):
    step: Array
    any_ended: Array
    cache: Cache
    history: Array
    sampled: Scored


def decode(
    model: Transformer,
    params: Params,
    cache: Cache,
    rows: RowInputs,
    vocabulary: Vocabulary,
    steps: Array,
    tokens_per_step: int,
) -> tuple[Cache, Scored]:
    """Make up to `steps` tokens a row without returning to the host. Ends when any row does.

    With `tokens_per_step` above 1, one step also verifies the draft tokens that follow in the
    history, and samples after each. A position's sample is the same however it is reached, so
    speculative decoding gives exactly the tokens that plain steps would.
    """
    batch_size = len(rows.position)
    offsets = jnp.arange(tokens_per_step)
    penalties, parameters = jax.tree.map(
        lambda x: x.repeat(tokens_per_step, axis=0), (rows.penalties, rows.parameters)
    )

    def should_continue(state: _DecodeState) -> Array:
        return (state.step < steps) & ~state.any_ended

    def step(state: _DecodeState) -> _DecodeState:
        index, _, cache, history, sampled = state
        is_wanted = index + offsets < rows.remaining[:, None]
        positions = jnp.where(is_wanted, rows.position[:, None] + index + offsets, PADDING)
        columns = positions - rows.history_start[:, None]
        ids = jnp.take_along_axis(history, columns, axis=1, mode="clip")
        hidden, cache = model.forward(params, Tokens(ids, positions), cache)

        logits = model.logits(params, hidden).reshape(batch_size * tokens_per_step, -1)
        histories = history.repeat(tokens_per_step, axis=0)
        adjusted = penalised(logits, penalties, histories, columns.ravel(), model.config.context)
        tokens = sample(
            jnp.where(vocabulary.allowed, adjusted, -jnp.inf), parameters, positions.ravel()
        )
        scored = jax.lax.cond(rows.wants_logprobs.any(), _scored, _unscored, logits, tokens)

        def record(earlier: Array, new: Array) -> Array:
            new = new.reshape(batch_size, tokens_per_step, *new.shape[1:])
            return jax.lax.dynamic_update_slice_in_dim(earlier, new, index, axis=1)

        next_token = tokens[::tokens_per_step]  # The other samples depend on draft tokens.
        all_rows = jnp.arange(batch_size)
        next_column = rows.position - rows.history_start + index + 1
        history = history.at[all_rows, next_column].set(next_token)
        is_eos = rows.stops_at_eos & vocabulary.is_end[next_token]
        ended = is_eos | (index + 1 == rows.remaining)
        any_ended = jnp.any(is_wanted[:, 0] & ended)
        return _DecodeState(
            index + 1, any_ended, cache, history, jax.tree.map(record, sampled, scored)
        )

    sampled = _unscored(None, jnp.full((batch_size, MAX_DECODE_STEPS), NO_TOKEN))
    start = _DecodeState(jnp.int32(0), jnp.bool(False), cache, rows.history, sampled)
    end = jax.lax.while_loop(should_continue, step, start)
    return end.cache, end.sampled


def beam_step(
    model: Transformer,
    params: Params,
    cache: Cache,
    parents: Int[Array, " rows"],
    rows: RowInputs,
    vocabulary: Vocabulary,
    count: int,
) -> tuple[Cache, tuple[Array, Array]]:
    """Each beam takes its parent's cache and reads its newest token.

    Gives the log-probabilities and the ids of the `count` likeliest tokens to follow.
    """
    columns = rows.position - rows.history_start
    ids = jnp.take_along_axis(rows.history, columns[:, None], axis=1)
    inherited = jax.tree.map(lambda x: x[parents], cache)
    hidden, cache = model.forward(params, Tokens(ids, rows.position[:, None]), inherited)
    logprobs = jax.nn.log_softmax(model.logits(params, hidden)[:, 0])
    logprobs = penalised(logprobs, rows.penalties, rows.history, columns, model.config.context)
    allowed = jnp.where(vocabulary.allowed, logprobs, -jnp.inf)
    return cache, jax.lax.top_k(allowed, min(count, model.vocab_size))


def _scored(logits: Logits, ids: Array) -> Scored:
    logprobs = jax.nn.log_softmax(logits)
    top, top_ids = jax.lax.top_k(logprobs, MAX_ALTERNATIVES)
    return Scored(ids, jnp.take_along_axis(logprobs, ids[:, None], axis=1)[:, 0], top_ids, top)


def _unscored(_: Logits | None, ids: Array) -> Scored:
    alternatives = (*ids.shape, MAX_ALTERNATIVES)
    return Scored(
        ids, jnp.zeros(ids.shape), jnp.zeros(alternatives, ids.dtype), jnp.zeros(alternatives)
    )
