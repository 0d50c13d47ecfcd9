"""Scoring that carries the KV cache from chunk to chunk, as Transformer-XL (Dai et al. 2019)."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from quillax.batch import UNSCORED, Batch, Tokens
from quillax.data.batching.packing import PackedRows
from quillax.data.storage.stream import TokenStream
from quillax.errors import InputError
from quillax.evaluate.perplexity import Score, score_batches
from quillax.model import Cache, Params, Transformer
from quillax.model.kernels import JIT_CACHE_SIZE
from quillax.tokenizers.tokenizer import Tokenizer

CHUNK = 256


def score_with_cache(
    model: Transformer,
    tokenizer: Tokenizer,
    params: Params,
    tokens: TokenStream | PackedRows,
    context: int,
    report: Callable[[int], None],
) -> Score:
    """Each token is computed once, and attends to up to `context` tokens of its document."""
    config = replace(model.config, context=context)
    config.require("carry", "decoder")
    if config.has_absolute_positions:
        raise InputError(
            f"carry needs positions that depend only on distance, and these are {config.positions}."
            " Use a smaller --stride instead."
        )
    if isinstance(tokens, PackedRows):
        raise InputError("carry is for plain text, not for chats.")
    widest_window = max(min(context, spec.window or context) for spec in config.layer_specs)
    cache = Cache.empty(config, 1, widest_window + CHUNK, model.kernels.cache_type)
    cache = cache._replace(segments=jnp.zeros_like(cache.positions))
    step = _jitted(model.clone(config=config))

    def loss(batch: Batch) -> jax.Array:
        nonlocal cache
        total, cache = step(params, cache, batch)
        return total

    return score_batches(_chunks(tokens, tokenizer.end_of_text), loss, tokenizer, report)


@functools.lru_cache(JIT_CACHE_SIZE)
def _jitted(model: Transformer) -> Callable[[Params, Cache, Batch], tuple[jax.Array, Cache]]:
    def step(params: Params, cache: Cache, batch: Batch) -> tuple[jax.Array, Cache]:
        hidden, cache = model.forward(params, batch.tokens, cache)
        return model.cross_entropy(params, hidden, batch.targets), cache

    return model.kernels.jit(step, donate_argnums=1)


def _chunks(tokens: TokenStream, end_of_text: int) -> Iterator[Batch]:
    """Positions run on across documents, and each document is a segment of its own."""
    pending = np.array([end_of_text], np.int32)
    position = document = 0
    padding = np.full(CHUNK - 1, end_of_text)  # Fills the last chunk, and is never scored.
    for block in itertools.chain(tokens.blocks(), [padding]):
        pending = np.concatenate([pending, block], dtype=np.int32, casting="unsafe")
        while len(pending) > CHUNK:
            ids, targets = pending[None, :CHUNK], pending[None, 1 : CHUNK + 1]
            positions = np.arange(position, position + CHUNK, dtype=np.int32)[None]
            documents = document + np.cumsum(ids == end_of_text, axis=1, dtype=np.int32)
            scored = np.where(targets == end_of_text, UNSCORED, targets)
            yield Batch(Tokens(ids, positions, documents), scored)
            pending = pending[CHUNK:]
            position, document = position + CHUNK, documents[0, -1]
