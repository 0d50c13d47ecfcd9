"""Text embeddings: final hidden states, mean-pooled and scaled to unit length."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from quillax.batch import Tokens
from quillax.common.console import progress
from quillax.data.batching.packing import isolated, packed, round_length
from quillax.errors import InputError
from quillax.model import Params, Transformer
from quillax.model.kernels import JIT_CACHE_SIZE

SHORTEST_ROW = 128
TOKENS_PER_BATCH = 1024


def embed_texts(model: Transformer, params: Params, texts: Sequence[Sequence[int]]) -> np.ndarray:
    """[texts, width]. Texts are packed into rows, and do not attend to one another."""
    context = model.config.context
    for number, ids in enumerate(texts, 1):
        if not 1 <= len(ids) <= context:
            raise InputError(
                f"Text {number:,} has {len(ids):,} tokens, but must have from 1 to {context:,}."
            )

    def row_length(number: int) -> int:
        return round_length(len(texts[number]), context, SHORTEST_ROW)

    vectors, done = np.zeros((len(texts), model.config.width), np.float32), 0
    longest_first = sorted(range(len(texts)), key=lambda number: -len(texts[number]))
    with progress("embedding", max(1, len(texts))) as report:
        for length, bucket in itertools.groupby(longest_first, row_length):
            numbers = list(bucket)
            layout = packed([len(texts[number]) for number in numbers], length)
            rows = [[numbers[index] for index in row] for row in layout]
            batch_size = max(1, TOKENS_PER_BATCH // length) if len(rows) > 1 else 1
            for batch in itertools.batched(rows, batch_size, strict=False):
                tokens, spans = _packed_batch(texts, batch, batch_size, length)
                hidden = np.asarray(_jitted(model)(params, tokens))
                for number, span in spans.items():
                    vectors[number] = hidden[span].mean(axis=0)
                done += len(spans)
                report(done)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)


def _packed_batch(
    texts: Sequence[Sequence[int]], rows: Sequence[list[int]], batch_size: int, length: int
) -> tuple[Tokens, dict[int, tuple[int, slice]]]:
    """The tokens, and each text's row and columns. `rows` holds indices into `texts`."""
    # The spare column is for the boundary after a text that fills its row.
    ids, is_boundary = np.zeros((2, batch_size, length + 1), np.int32)
    spans = {}
    for row, numbers in enumerate(rows):
        start = 0
        for number in numbers:
            end = start + len(texts[number])
            ids[row, start:end] = texts[number]
            is_boundary[row, end] = 1
            spans[number] = row, slice(start, end)
            start = end
    return isolated(ids[:, :-1], is_boundary[:, :-1]), spans


@functools.lru_cache(JIT_CACHE_SIZE)
def _jitted(model: Transformer) -> Callable[[Params, Tokens], jax.Array]:
    return model.kernels.jit(lambda params, tokens: model.forward(params, tokens)[0])
