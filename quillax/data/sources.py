"""Which files a path stands for, and of what kind each is."""

import glob
import os
import posixpath
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from upath import UPath

from quillax.console import log
from quillax.errors import InputError
from quillax.files import (
    DATA_MARKER,
    RUN_MARKER,
    SWEEP_MARKER,
    as_path,
    is_local,
    is_web,
    reading,
    shown,
)

Kind = Literal["text", "json", "parquet", "tokens"]

_PROSE = ".txt .text .md .markdown .rst .tex .html .htm"
_CODE = (
    ".py .pyi .pyx .c .h .cc .cpp .cxx .hpp .cu .cuh .rs .go .java .kt .scala .cs .swift .js .jsx "
    ".mjs .ts .tsx .css .rb .php .pl .lua .r .jl .hs .ml .lean .sh .bash .sql"
)
KINDS: dict[str, Kind] = {
    **dict.fromkeys(f"{_PROSE} {_CODE}".split(), "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".bin": "tokens",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_MARKERS = (DATA_MARKER, RUN_MARKER, SWEEP_MARKER)

# What file systems report that changes when a file's content does.
_VERSION_KEYS = ("mtime", "created", "ETag", "etag", "Last-Modified")


class SourceFile(NamedTuple):
    location: str
    size: int
    version: str = ""

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self._suffixes()[-1])

    @property
    def kind(self) -> Kind | None:
        return KINDS.get(self._suffixes()[-2 if self.compression else -1])

    def _suffixes(self) -> tuple[str, str]:
        stem, last = posixpath.splitext(shown(self.location).lower())
        return posixpath.splitext(stem)[1], last


@dataclass
class Found:
    """What some paths hold, in order."""

    documents: list[SourceFile] = field(default_factory=list)
    token_files: list[SourceFile] = field(default_factory=list)
    prepared: list[UPath] = field(default_factory=list)

    def add(self, file: SourceFile) -> None:
        (self.token_files if file.kind == "tokens" else self.documents).append(file)


def find(locations: Sequence[str], *, quietly: bool = False) -> Found:
    """Expand files, folders, globs and URLs. A file that is named is read whatever its ending."""
    if not locations:
        raise InputError("No data was given. Name some text with --data.")
    found = Found()
    for location in locations:
        with reading(location):
            for path in _matches(location):
                info = path.fs.info(path.path)
                if info["type"] == "directory":
                    _add_folder(found, path, quietly)
                elif info["type"] == "file":
                    found.add(_source_file(str(path), info))
                else:
                    raise InputError(
                        f"{shown(path)} is a pipe or a device. Save the text to a file."
                    )
    return found


def apart_from(files: list[SourceFile], held_out: list[SourceFile]) -> list[SourceFile]:
    """The files to train on, when a folder or a glob also covers those for validation."""

    def identity(file: SourceFile) -> str:
        return file.location if "://" in file.location else os.path.realpath(file.location)

    held = set(map(identity, held_out))
    rest = [file for file in files if identity(file) not in held] if held else files
    if 0 < len(rest) < len(files):
        log.info(f"Left {len(files) - len(rest):,} validation files out of training.")
    return rest or files


def _matches(location: str) -> list[UPath]:
    path = as_path(location)
    # A name with brackets in it means the file, if there is one.
    if is_web(location) or not glob.has_magic(location) or path.exists():
        return [path]
    if is_local(path):
        names = glob.glob(os.path.expanduser(location), recursive=True)
    else:
        names = [path.fs.unstrip_protocol(name) for name in path.fs.glob(path.path)]
    if not names:
        raise InputError(f"No file matches {location}. Check the path.")
    # `**` matches folders and also their files, which must not be read twice.
    outermost: set[str] = set()
    for name in sorted(name.rstrip("/") for name in names):
        if outermost.isdisjoint(_ancestors(name)):
            outermost.add(name)
    return [as_path(name) for name in sorted(outermost)]


def _ancestors(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _add_folder(found: Found, folder: UPath, quietly: bool) -> None:
    if (folder / DATA_MARKER).exists():
        found.prepared.append(folder)
        return
    entries = dict(_walk(folder))
    # Runs and prepared data are often kept beside the text that they came from.
    own = {above for above, name in map(posixpath.split, entries) if name in _MARKERS}
    files = [
        file
        for name in sorted(entries)
        if (file := _source_file(f"{str(folder).rstrip('/')}/{name}", entries[name])).kind
        and entries[name]["type"] == "file"
        and own.isdisjoint(_ancestors(name))
    ]
    # nanoGPT leaves its text and its script beside train.bin. Other .bin files among text are
    # something else, such as firmware or weights.
    token_files = [file for file in files if file.kind == "tokens"]
    if any("train" in posixpath.basename(file.location) for file in token_files):
        files = token_files
    else:
        files = [file for file in files if file.kind != "tokens"] or token_files
    skipped = len(entries) - len(files)
    if not files:
        raise InputError(
            f"{folder} holds no file with a known ending, such as .txt, .jsonl or .parquet "
            f"({skipped} skipped). To read others as text, name them or use a glob."
        )
    if skipped and not quietly:
        log.info(f"Skipped {skipped:,} of the files in {folder}: not a kind that is read.")
    for file in files:
        found.add(file)


def _walk(folder: UPath) -> Iterator[tuple[str, dict[str, Any]]]:
    """Files below a folder, by relative name. Hidden files and folders are left out."""
    if not is_local(folder):
        for name, info in folder.fs.find(folder.path, detail=True).items():
            relative = posixpath.relpath(name, folder.path)
            if "/." not in f"/{relative}":
                yield relative, info
        return

    def fail(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}")

    # fsspec's walk would take a link to a folder for a file, and pass over errors.
    seen = set()
    for parent, folders, names in os.walk(folder.path, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in (os.path.join(parent, name) for name in names if not name.startswith(".")):
            with reading(name):
                info = folder.fs.info(name)
            yield name[len(folder.path) :].lstrip("/"), info


def _source_file(location: str, info: dict[str, Any]) -> SourceFile:
    version = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
    # A server that tells no version is read afresh each time.
    return SourceFile(location, info["size"] or 0, version or uuid.uuid4().hex)
