"""Flat arrays in local files or buckets, verified block by block as they are read.

Files are read and never mapped, since a map of a file that is then truncated kills the process.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from quillax.common.files import as_path, reading, shown
from quillax.data.storage.token_cache import Entry
from quillax.errors import InputError

BLOCK_BYTES = 4096
HASH = np.dtype("<u8")
# Hashes are fetched a page at a time: a larger one from a bucket, where each request is slow.
_PAGE_HASHES, _REMOTE_PAGE_HASHES, _PAGES_KEPT = 512, 8192, 2048


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def hash_blocks(content: bytes | memoryview) -> np.ndarray:
    """The XXH3 of each block. The last may be short."""
    view, starts = memoryview(content), range(0, len(content), BLOCK_BYTES)
    return np.array([xxh3_64_intdigest(view[at : at + BLOCK_BYTES]) for at in starts], HASH)


class BlockHashes(NamedTuple):
    """Where a file's hashes are: in `table` from row `first` on, each XORed with `key`."""

    table: "ArrayFile"
    first: int
    key: int
    remedy: str
    entry: Entry | None = None
    """The entry of the cache that holds the table, and stays there while this lives."""


class ArrayFile(NamedTuple):
    """A flat array that fills a file, from `offset` bytes on."""

    location: str
    dtype: np.dtype
    length: int
    offset: int = 0
    hashes: BlockHashes | None = None

    @property
    def is_remote(self) -> bool:
        return "://" in self.location

    @property
    def size(self) -> int:
        return self.offset + self.length * self.dtype.itemsize

    def read(self, start: int, count: int) -> np.ndarray:
        return self.read_ranges([(start, min(count, self.length - start))])[0]

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """The items of each `(start, count)`."""
        with reading(self.location), self._reader() as read_bytes:
            return [self._items(read_bytes, start, count) for start, count in ranges]

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Callable[[int, int], bytes]]:
        """A function of a size and an offset."""
        if self.is_remote:
            path = as_path(self.location)
            yield lambda size, first: path.fs.cat_file(path.path, start=first, end=first + size)
            return
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            yield functools.partial(os.pread, descriptor)
        finally:
            os.close(descriptor)

    def _items(self, read_bytes: Callable[[int, int], bytes], start: int, count: int) -> np.ndarray:
        if not count:
            return np.zeros(0, self.dtype)
        wanted = self.offset + start * self.dtype.itemsize
        first, end = wanted, wanted + count * self.dtype.itemsize
        if self.hashes:
            first, end = first - first % BLOCK_BYTES, min(end + -end % BLOCK_BYTES, self.size)
        content = read_bytes(end - first, first)
        if len(content) != end - first:
            cause = ", or its server cannot send part of a file" if self.is_remote else ""
            raise InputError(
                f"{shown(self.location)} gave {len(content):,} bytes where {end - first:,} were "
                f"asked for. It was truncated or changed after it was opened{cause}."
            )
        if self.hashes:
            self._verify(self.hashes, content, first // BLOCK_BYTES)
        return np.frombuffer(content, self.dtype, count, wanted - first)

    def _verify(self, hashes: BlockHashes, content: bytes, first_block: int) -> None:
        page_size = _REMOTE_PAGE_HASHES if hashes.table.is_remote else _PAGE_HASHES
        for block, at in enumerate(range(0, len(content), BLOCK_BYTES), first_block):
            page, row = divmod(hashes.first + block, page_size)
            expected = _page(hashes.table, hashes.key, page * page_size, page_size)[row]
            if xxh3_64_intdigest(content[at : at + BLOCK_BYTES]) != expected:
                _page.cache_clear()  # It may be the hashes that are damaged, and then mended.
                if hashes.entry:
                    hashes.entry.discard()
                raise InputError(
                    f"{shown(self.location)} is damaged or has changed: the block at byte "
                    f"{block * BLOCK_BYTES:,} does not have its recorded hash. {hashes.remedy}"
                )


@functools.lru_cache(_PAGES_KEPT)
def _page(table: ArrayFile, key: int, start: int, count: int) -> memoryview:
    return (table.read(start, count) ^ np.uint64(key)).data
