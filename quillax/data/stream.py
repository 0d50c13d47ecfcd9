"""Stretches of many token files, read as one long sequence."""

import functools
import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from quillax.errors import InputError
from quillax.files import as_path, reading, shown

# Each map holds a file open, and a process may have only so many. Further files are read.
MAX_MAPPED_FILES = 100
REQUESTS_AT_ONCE = 32


class ArrayFile(NamedTuple):
    """A flat array in a local file or in a bucket, `offset` bytes from the start."""

    location: str
    dtype: np.dtype
    length: int
    offset: int = 0

    @property
    def is_remote(self) -> bool:
        return "://" in self.location

    def read(self, start: int, count: int) -> np.ndarray:
        count = min(count, self.length - start)
        first = self.offset + start * self.dtype.itemsize
        size = count * self.dtype.itemsize
        with reading(self.location):
            content = self._bytes(first, size) if size else b""
        if len(content) != size:
            raise InputError(
                f"{shown(self.location)} gave {len(content):,} bytes where {size:,} were asked "
                "for. It has changed, or its server cannot send part of a file."
            )
        return np.frombuffer(content, self.dtype)

    def _bytes(self, first: int, size: int) -> bytes:
        if self.is_remote:
            path = as_path(self.location)
            return path.fs.cat_file(path.path, start=first, end=first + size)
        with open(self.location, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, first)

    def mapped(self) -> np.ndarray:
        with reading(self.location), open(self.location, "rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        pages.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch text of other batches.
        return np.frombuffer(pages, self.dtype, self.length, self.offset)


class Stream:
    """The spans `(file number, start, length)`, end to end."""

    def __init__(self, files: Sequence[ArrayFile], spans: np.ndarray | None = None) -> None:
        if spans is None:
            spans = np.array([(n, 0, file.length) for n, file in enumerate(files)], np.int64)
        self.files, self.spans = files, spans.reshape(-1, 3)[spans.reshape(-1, 3)[:, 2] > 0]
        self._ends = np.cumsum(self.spans[:, 2])
        self._is_remote = any(file.is_remote for file in files)
        self._mapped = functools.cache(lambda number: files[number].mapped())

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
        if self._is_remote:
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                pieces = list(pool.map(self._piece, *zip(*ranges, strict=True)))
        else:
            pieces = [self._piece(*each) for each in ranges]
        return np.concatenate(pieces, dtype=np.int32)

    def _piece(self, file: int, start: int, count: int) -> np.ndarray:
        if self._is_remote or file >= MAX_MAPPED_FILES:
            return self.files[file].read(start, count)
        return self._mapped(file)[start : start + count]
