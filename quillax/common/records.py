"""Files that appear whole or not at all, and the small versioned records kept in them."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

import msgspec
from upath import UPath

from quillax.common.files import is_local, reading
from quillax.errors import InputError


@contextlib.contextmanager
def atomic_writer(path: UPath) -> Iterator[IO[bytes]]:
    """Open a file that appears whole or not at all."""
    if is_local(path) and os.path.exists(path.path) and not os.path.isfile(path.path):
        raise InputError(f"{path} is a folder, a pipe or a device. Name a file.")
    folder = Path(path.parent.path if is_local(path) else tempfile.gettempdir())
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if is_local(path):
            partial.replace(path.path)
        else:
            path.fs.put_file(str(partial), path.path)
    finally:
        partial.unlink(missing_ok=True)


def write_record(path: UPath, record: Any) -> None:
    with atomic_writer(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")


class _Header(msgspec.Struct):
    format_version: int = 0


class _Marker(msgspec.Struct):
    VERSION: ClassVar[int] = 1

    format_version: int


def mark_folder(marker: UPath) -> None:
    """Say what a folder is for, unless a newer Quillax has begun work in it."""
    if marker.exists():
        read_record(marker, _Marker)
    else:
        write_record(marker, _Marker(_Marker.VERSION))


def read_record[Record](path: UPath, kind: type[Record]) -> Record:
    """Read JSON as `kind`, refusing a later `format_version` than `kind` has."""
    with reading(path):
        content = path.read_bytes()
    try:
        found = msgspec.json.decode(content, type=_Header).format_version
        if found > getattr(kind, "VERSION", found):
            raise InputError(
                f"{path} has format version {found}, from a newer Quillax. Upgrade to open it."
            )
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or was not written by Quillax: {error}") from None
