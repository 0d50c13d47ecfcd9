"""Batches in which every token of every document is a target exactly once."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from quillax.batch import UNSCORED, Batch, Tokens

Window = tuple[np.ndarray, int]
"""Up to context + 1 tokens of one document, and how many at its start are not to be scored."""


def scoring_batches(
    blocks: Iterable[np.ndarray], end_of_text: int, rows: int, context: int, stride: int
) -> Iterator[Batch]:
    """Documents share rows, but never see one another."""
    packed = _packed(_windows(blocks, end_of_text, context, stride), context)
    while group := list(itertools.islice(packed, rows)):
        ids, positions, segments = np.zeros((3, rows, context), np.int32)
        targets = np.full((rows, context), UNSCORED, np.int32)
        for row, windows in enumerate(group):
            at = 0
            for segment, (tokens, seen) in enumerate(windows, 1):
                stop = at + len(tokens) - 1
                ids[row, at:stop], segments[row, at:stop] = tokens[:-1], segment
                positions[row, at:stop] = np.arange(stop - at)
                targets[row, at + seen - 1 : stop] = tokens[seen:]
                at = stop
        yield Batch(Tokens(ids, positions, segments), targets)


def _windows(
    blocks: Iterable[np.ndarray], end_of_text: int, context: int, stride: int
) -> Iterator[Window]:
    held, seen = np.array([end_of_text]), 1
    for block in blocks:
        for number, piece in enumerate(np.split(block, np.flatnonzero(block == end_of_text))):
            if number:
                if len(held) > seen:
                    yield held, seen
                held, seen = held[:0], 1
            held = np.concatenate([held, piece])
            while len(held) > context:
                yield held[: context + 1], seen
                held, seen = held[stride:], context + 1 - stride
    if len(held) > seen:
        yield held, seen


def _packed(windows: Iterable[Window], context: int) -> Iterator[list[Window]]:
    """Whole windows get a row each, and shorter ones share."""
    row: list[Window] = []
    used = 0
    for window in windows:
        length = len(window[0]) - 1
        if length == context:
            yield [window]
            continue
        if used + length > context:
            yield row
            row, used = [], 0
        row.append(window)
        used += length
    if row:
        yield row
