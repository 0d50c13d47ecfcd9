"""The cache of what is derived from data files: bounded, and safe to share between runs.

An entry is a folder. Every process that reads one holds a shared lock on it, and it is evicted only
under an exclusive lock, so a live run never loses its tokens.
"""

import contextlib
import fcntl
import gc
import hashlib
import math
import os
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import msgspec

from quillax.common.files import as_path, cache_folder, shown, writing
from quillax.common.records import read_record, write_record
from quillax.data.reading.formats import SourceFile
from quillax.errors import InputError

DEFAULT_LIMIT_BYTES = 20 * 10**9
LIMIT_VARIABLE = "QUILLAX_CACHE_GB"

_ENTRY_NAME = re.compile(r"[0-9a-f]{24}(-\w+)?")
_IN_USE, _BUILDING, _COMPLETE, _RECORD = ".in-use", ".building", ".complete", ".entry.json"


class Entry:
    """A folder in the cache. It is not evicted while this object lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = _shared_lock(folder)
        weakref.finalize(self, os.close, self._lock)

    def discard(self) -> None:
        """Have it built again by the next run that asks for it."""
        with contextlib.suppress(OSError):
            (self.folder / _COMPLETE).unlink()

    def is_in_place(self) -> bool:
        return _is_file_at(self._lock, self.folder / _IN_USE)


_held: weakref.WeakValueDictionary[Path, Entry] = weakref.WeakValueDictionary()


class _Record(msgspec.Struct):
    sources: dict[str, str]
    """A digest of each source file's version, by a digest of its location."""
    size: int | None = None
    """Known once the entry has been built."""


def cached(name: str, sources: Sequence[SourceFile], build: Callable[[Path, bool], None]) -> Entry:
    """The entry of this name. `build` gets its folder, and whether what is there was discarded."""
    folder = cache_folder().absolute() / "tokens" / name
    with writing(folder, "Set QUILLAX_CACHE to a folder with room."):
        entry = _held.get(folder)
        if not (entry and entry.is_in_place()):
            entry = _held[folder] = Entry(folder)
        if not (folder / _COMPLETE).exists():
            with filelock.FileLock(folder / _BUILDING):
                if not (folder / _COMPLETE).exists():
                    _build(folder, sources, build)
        with contextlib.suppress(OSError):  # It may be another user's, or on a read-only disk.
            now = time.time_ns()  # The file system's own clock ticks too slowly to order uses.
            os.utime(folder, ns=(now, now))
    return entry


def _build(
    folder: Path, sources: Sequence[SourceFile], build: Callable[[Path, bool], None]
) -> None:
    limit, earlier = _chosen_limit(), _record_of(folder)
    record = _Record({_short(shown(file.location)): _short(repr(file[:3])) for file in sources})
    write_record(as_path(folder / _RECORD), record)
    for other in _entries(folder.parent):  # Before building, so that their room can be used.
        if any(record.sources.get(key, old) != old for key, old in other.sources.items()):
            _evict(other.folder)
    build(folder, earlier.size is not None)
    record.size = _size_of(folder)
    write_record(as_path(folder / _RECORD), record)
    (folder / _COMPLETE).touch()
    _trim(folder.parent, limit)


def _chosen_limit() -> float | None:
    if not (text := os.environ.get(LIMIT_VARIABLE)):
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * 1e9
    raise InputError(f"{LIMIT_VARIABLE} is {text!r}, but must be a number of gigabytes.")


def _trim(cache: Path, limit: float | None) -> None:
    """Evict the least recently used entries until the rest fit."""
    entries = sorted(_entries(cache))
    sizes = [each.size for each in entries]
    if limit is None:  # A corpus that took hours to tokenize should survive a small one.
        limit = max(DEFAULT_LIMIT_BYTES, 2 * max(sizes, default=0))
    total = sum(sizes)
    for each in entries:
        if total > limit and _evict(each.folder):
            total -= each.size


class _Listed(NamedTuple):
    last_used: float
    folder: Path
    size: int
    sources: dict[str, str]


def _entries(cache: Path) -> list[_Listed]:
    entries = []
    for folder in cache.iterdir():
        if _ENTRY_NAME.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            with contextlib.suppress(OSError):  # Another process has just evicted it.
                record = _record_of(folder)
                size = _size_of(folder) if record.size is None else record.size
                entries.append(_Listed(folder.stat().st_mtime, folder, size, record.sources))
    return entries


def _record_of(folder: Path) -> _Record:
    try:
        return read_record(as_path(folder / _RECORD), _Record)
    except InputError:
        return _Record({})


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _short(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def _evict(folder: Path) -> bool:
    """Delete an entry, unless a run is reading it or it is not ours to delete."""
    if folder in _held:
        gc.collect()  # A run that has ended may live on in a reference cycle.
        if folder in _held:
            return False
    # Renamed first, so that nobody opens a half-deleted entry. A kill leaves it for a later trim.
    doomed = folder.with_name(f"{uuid.uuid4().hex[:24]}-evicted")
    try:
        with (folder / _IN_USE).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not _is_file_at(lock.fileno(), folder / _IN_USE):
                return False
            folder.rename(doomed)
    except OSError:
        return False
    shutil.rmtree(doomed, ignore_errors=True)
    return True


def _shared_lock(folder: Path) -> int:
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = os.open(folder / _IN_USE, os.O_RDONLY | os.O_CREAT, 0o666)
        except FileNotFoundError:
            continue
        fcntl.flock(lock, fcntl.LOCK_SH)
        if _is_file_at(lock, folder / _IN_USE):
            return lock
        os.close(lock)  # The entry was evicted while we waited.


def _is_file_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
