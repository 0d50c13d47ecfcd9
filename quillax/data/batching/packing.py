"""Sequences of different lengths, laid end to end in rows of one length."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from quillax.batch import UNSCORED, Batch, Tokens

_BEGINS, _SCORED, _FLAG_BITS = 1, 2, 2


def packed(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The numbers of the sequences in each row. Each in turn takes the tightest gap that fits."""
    rows: list[list[int]] = []
    gaps: list[int] = []
    rows_with: dict[int, list[list[int]]] = {}
    for number, length in enumerate(lengths):
        if (at := bisect.bisect_left(gaps, length)) == len(gaps):
            rows.append(row := [])
            gap = room
        else:
            row = rows_with[gap := gaps[at]].pop()
            if not rows_with[gap]:
                del gaps[at]
        row.append(number)
        if not rows_with.setdefault(gap - length, []):
            bisect.insort(gaps, gap - length)
        rows_with[gap - length].append(row)
    return rows


def tightly_packed(lengths: Sequence[int], room: int) -> Iterator[list[int]]:
    """As `packed`, for when order is free: the longest left, and whatever best fills the rest."""
    left: dict[int, list[int]] = {}
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        left.setdefault(lengths[number], []).append(number)

    def taken(length: int) -> int:
        number = left[length].pop()
        if not left[length]:
            del left[length]
        return number

    while left:
        row = [taken(next(iter(left)))]
        gap = room - lengths[row[0]]
        # Subset sum: bit n says that the candidates so far can fill n places.
        tried, sums = [], 1
        for length in (n for n, numbers in left.items() for _ in numbers[: gap // n]):
            tried.append((length, sums))
            if (sums := (sums | sums << length) % (2 << gap)) >> gap:
                break
        filled = sums.bit_length() - 1
        for length, without in reversed(tried):
            if not without >> filled & 1:
                row.append(taken(length))
                filled -= length
        yield row


def round_length(inputs: int, limit: int, shortest: int) -> int:
    """One of a few lengths, so that few programs are compiled."""
    return min(limit, max(shortest, 1 << (inputs - 1).bit_length()))


def flagged(ids: Sequence[int], scored: Sequence[bool]) -> np.ndarray:
    """One number for each token: its id, whether it is a target, and whether it is the first."""
    tokens = np.array(ids, np.int32) << _FLAG_BITS
    tokens[np.array(scored, bool)] |= _SCORED
    tokens[0] |= _BEGINS
    return tokens


def isolated(ids: np.ndarray, begins: np.ndarray) -> Tokens:
    """Rows whose sequences each count from 0, and never see one another."""
    columns = np.arange(ids.shape[1], dtype=np.int32)
    positions = columns - np.maximum.accumulate(np.where(begins, columns, 0), axis=1)
    return Tokens(ids, positions, begins.cumsum(axis=1, dtype=np.int32))


class PackedRows:
    """Whole `flagged` examples in rows of `length` inputs. It is read as a `TokenStream` is."""

    EMPTY = 0

    def __init__(self, examples: Sequence[np.ndarray], length: int) -> None:
        layout = packed([len(example) for example in examples], length + 1)
        self.length, self.rows = length, np.zeros((len(layout), length + 1), np.int32)
        for row, numbers in zip(self.rows, layout, strict=True):
            content = np.concatenate([examples[number] for number in numbers])
            row[: len(content)] = content
        self.targets = int(np.count_nonzero(self.rows & _SCORED))

    def __len__(self) -> int:
        return len(self.rows) * self.length

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """The rows that these places lie in."""
        return self.rows[starts // self.length, :length]

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self.rows), size):
            rows = self.rows[start : start + size]
            yield self.batch(
                np.pad(rows, ((0, size - len(rows)), (0, 0)), constant_values=self.EMPTY)
            )

    def batch(self, rows: np.ndarray) -> Batch:
        ids = rows >> _FLAG_BITS
        targets = np.where(rows[:, 1:] & _SCORED, ids[:, 1:], UNSCORED)
        return Batch(isolated(ids[:, :-1], rows[:, :-1] & _BEGINS), targets)
