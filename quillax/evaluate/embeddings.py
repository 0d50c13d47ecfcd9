"""A vector for each text."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from quillax.batch import Tokens
from quillax.console import progress
from quillax.data.packing import isolated, packed, round_length
from quillax.errors import InputError
from quillax.model import Params, Transformer
from quillax.model.kernels import PROGRAMS_KEPT

SHORTEST_ROW, TOKENS_AT_ONCE = 128, 1024


def embedded(model: Transformer, params: Params, texts: Sequence[Sequence[int]]) -> np.ndarray:
    """Texts are packed, and never see one another."""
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
        for length, same in itertools.groupby(longest_first, row_length):
            numbers = list(same)
            layout = packed([len(texts[number]) for number in numbers], length)
            rows = [[numbers[n] for n in row] for row in layout]
            count = max(1, TOKENS_AT_ONCE // length) if len(rows) > 1 else 1
            for start in range(0, len(rows), count):
                tokens, spans = _laid_out(texts, rows[start : start + count], count, length)
                hidden = np.asarray(_jitted(model)(params, tokens))
                for number, span in spans.items():
                    vectors[number] = hidden[span].mean(axis=0)
                report(done := done + len(spans))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)


def _laid_out(
    texts: Sequence[Sequence[int]], rows: list[list[int]], count: int, length: int
) -> tuple[Tokens, dict[int, tuple[int, slice]]]:
    ids, begins = np.zeros((2, count, length + 1), np.int32)
    spans = {}
    for row, numbers in enumerate(rows):
        at = 0
        for number in numbers:
            spans[number] = span = row, slice(at, at := at + len(texts[number]))
            ids[span], begins[row, at] = texts[number], 1
    return isolated(ids[:, :-1], begins[:, :-1]), spans


@functools.lru_cache(PROGRAMS_KEPT)
def _jitted(model: Transformer) -> Any:
    return model.kernels.jit(lambda params, tokens: model.forward(params, tokens)[0])
