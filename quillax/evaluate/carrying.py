"""Scoring that carries the cache from segment to segment, as Transformer-XL (Dai et al. 2019)."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from quillax.batch import UNSCORED, Batch, Tokens
from quillax.data.packing import PackedRows
from quillax.data.stream import TokenStream
from quillax.data.tokenizer import Tokenizer
from quillax.errors import InputError
from quillax.evaluate.perplexity import Score, totalled
from quillax.model import Cache, Params, Transformer
from quillax.model.kernels import PROGRAMS_KEPT

SEGMENT = 256


def carried(
    model: Transformer,
    tokenizer: Tokenizer,
    params: Params,
    tokens: TokenStream | PackedRows,
    context: int,
    report: Callable[[int], None],
) -> Score:
    """Each token is read once, and every layer attends to up to `context` of its document."""
    config = replace(model.config, context=context)
    config.require("carry", "decoder")
    if config.has_absolute_positions:
        raise InputError(
            f"carry needs positions that depend only on distance, and these are {config.positions}."
            " Use a smaller --stride instead."
        )
    if isinstance(tokens, PackedRows):
        raise InputError("carry is for plain text, not for chats.")
    reach = max(min(context, spec.window or context) for spec in config.layer_specs)
    cache = Cache.empty(config, 1, reach + SEGMENT, model.kernels.cache_type)
    cache, step = cache._replace(segments=cache.positions * 0), _jitted(model.clone(config=config))

    def loss(batch: Batch) -> jax.Array:
        nonlocal cache
        total, cache = step(params, cache, batch)
        return total

    return totalled(_segments(tokens, tokenizer.end_of_text), loss, tokenizer, report)


@functools.lru_cache(PROGRAMS_KEPT)
def _jitted(model: Transformer) -> Any:
    def step(params: Params, cache: Cache, batch: Batch) -> tuple[jax.Array, Cache]:
        hidden, cache = model.forward(params, batch.tokens, cache)
        return model.cross_entropy(params, hidden, batch.targets), cache

    return model.kernels.jit(step, donate_argnums=1)


def _segments(tokens: TokenStream, end_of_text: int) -> Iterator[Batch]:
    """Positions run on across documents, whose numbers keep them apart."""
    held, position, document = np.array([end_of_text], np.int32), 0, 0
    last = np.full(SEGMENT - 1, end_of_text)  # Fills the last segment, and is never scored.
    for block in (each for blocks in (tokens.blocks(), [last]) for each in blocks):
        held = np.concatenate([held, block], dtype=np.int32, casting="unsafe")
        while len(held) > SEGMENT:
            ids, targets, held = held[None, :SEGMENT], held[None, 1 : SEGMENT + 1], held[SEGMENT:]
            positions = np.arange(position, position + SEGMENT, dtype=np.int32)[None]
            documents = document + np.cumsum(ids == end_of_text, axis=1, dtype=np.int32)
            position, document = position + SEGMENT, documents[0, -1]
            scored = np.where(targets == end_of_text, UNSCORED, targets)
            yield Batch(Tokens(ids, positions, documents), scored)
