"""Stretches of many token files, read as one long sequence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from quillax.data.storage.array_file import ArrayFile

REQUESTS_AT_ONCE = 32


class TokenStream:
    """The spans `(file number, start, length)`, end to end."""

    def __init__(self, files: Sequence[ArrayFile], spans: np.ndarray | None = None) -> None:
        if spans is None:
            spans = np.array([(n, 0, file.length) for n, file in enumerate(files)], np.int64)
        spans = spans.reshape(-1, 3)
        self.files, self.spans = files, spans[spans[:, 2] > 0]
        self._ends = np.cumsum(self.spans[:, 2])
        self._is_remote = any(file.is_remote for file in files)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """`length` tokens from each start, going round from the end to the beginning."""
        ranges, rows = [], np.arange(len(starts))
        at, wanted = starts.astype(np.int64), np.full(len(starts), length)
        while len(rows):
            at %= len(self)
            span = np.searchsorted(self._ends, at, side="right")
            left = self._ends[span] - at
            file, start, size = self.spans[span].T
            taken = np.minimum(wanted, left)
            ranges.append(np.stack([rows, file, start + size - left, taken], axis=1))
            more = taken < wanted
            rows, at, wanted = rows[more], (at + taken)[more], (wanted - taken)[more]
        table = np.concatenate(ranges)
        table = table[np.argsort(table[:, 0], kind="stable"), 1:]
        return self._read(table.tolist()).reshape(len(starts), length)

    def blocks(self, size: int = 2**18) -> Iterator[np.ndarray]:
        """The whole sequence, in order."""
        for start in range(0, len(self), size):
            yield self.windows(np.array([start]), min(size, len(self) - start))[0]

    def _read(self, ranges: list[list[int]]) -> np.ndarray:
        """The ranges `(file number, start, count)`, end to end."""
        if self._is_remote:
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                pieces = list(pool.map(lambda each: self.files[each[0]].read(*each[1:]), ranges))
        else:
            by_file = defaultdict(list)  # So that each file is opened once.
            for file, start, count in ranges:
                by_file[file].append((start, count))
            read = {file: iter(self.files[file].read_ranges(own)) for file, own in by_file.items()}
            pieces = [next(read[file]) for file, _, _ in ranges]
        return np.concatenate(pieces, dtype=np.int32)
