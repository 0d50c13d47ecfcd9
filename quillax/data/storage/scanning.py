"""Hashes for files that came without any: .bin files, and the first release's prepared data.

They are read whole once, and their hashes are kept in the cache until a file changes.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from quillax.common.console import log, progress
from quillax.common.files import as_path, cache_folder, reading
from quillax.common.records import atomic_writer
from quillax.data.reading.formats import SourceFile
from quillax.data.storage import token_cache
from quillax.data.storage.array_file import HASH, ArrayFile, BlockHashes, count_blocks, hash_blocks

# Beyond these sizes, a pass over the files would hold up every host for minutes.
MAX_LOCAL_BYTES, MAX_REMOTE_BYTES = 2**35, 2**30
_READ_BYTES = 2**23
_TABLE, _DIGEST = "hashes", "digest"


class Scanned(NamedTuple):
    files: list[ArrayFile]
    digest: str | None = None
    """Of all their bytes, if they were scanned."""


def scanned(
    files: Sequence[ArrayFile],
    versions: Sequence[SourceFile],
    remedy: str,
    check: Callable[[], None] = lambda: None,
    checked_against: str = "",
) -> Scanned:
    """The files, to be verified as they are read. `check` may refuse them after the first pass."""
    total = sum(file.size for file in files)
    limit = MAX_REMOTE_BYTES if any(file.is_remote for file in files) else MAX_LOCAL_BYTES
    if not files or total > limit:
        return Scanned(list(files))
    if not _is_writable(cache_folder()):
        log.warning(f"The tokens are not verified, as {cache_folder()} cannot be written.")
        return Scanned(list(files))

    def build(folder: Path, _: bool) -> None:
        with atomic_writer(as_path(folder / _TABLE)) as table:
            table.writelines(hashes.data for hashes in _all_hashes(files, total))
        check()
        (folder / _DIGEST).write_bytes(_digest_of_table(folder).encode())

    name = hashlib.sha256(ascii((versions, checked_against)).encode()).hexdigest()[:24]
    firsts = np.cumsum([0, *(count_blocks(file.size) for file in files)]).tolist()
    entry = token_cache.cached(f"{name}-hashes", versions, build)
    table = ArrayFile(str(entry.folder / _TABLE), HASH, firsts[-1])
    if (digest := _sound_digest(entry.folder)) is None:
        entry.discard()
        entry = token_cache.cached(f"{name}-hashes", versions, build)
        digest = _sound_digest(entry.folder)
    verified = [
        file._replace(hashes=BlockHashes(table, first, 0, remedy, entry))
        for file, first in zip(files, firsts, strict=False)
    ]
    return Scanned(verified, digest)


def _digest_of_table(folder: Path) -> str:
    return xxh3_128_hexdigest((folder / _TABLE).read_bytes())


def _sound_digest(folder: Path) -> str | None:
    """The digest of the cached hashes, unless they are damaged themselves."""
    with reading(folder), contextlib.suppress(FileNotFoundError):
        if (digest := _digest_of_table(folder)).encode() == (folder / _DIGEST).read_bytes():
            return digest
    return None


def _all_hashes(files: Sequence[ArrayFile], total: int) -> Iterator[np.ndarray]:
    done = 0
    with progress("hashing tokens", max(1, total)) as report:
        for file in files:
            whole = ArrayFile(file.location, np.dtype("u1"), file.size)
            for start in range(0, file.size, _READ_BYTES):
                content = whole.read(start, _READ_BYTES)
                yield hash_blocks(content.data)
                report(done := done + len(content))


def _is_writable(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
    return nearest.is_dir() and os.access(nearest, os.W_OK)
