"""`STEP.json`, which makes a checkpoint exist and says what it should hold."""

import hashlib
import os
import posixpath
import re
from typing import Annotated, ClassVar

import msgspec
from upath import UPath

from quillax.common.files import is_local
from quillax.errors import InputError


class DamageError(InputError):
    """A checkpoint is proven not to be what was saved."""


class SavedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    size: int
    sha256: str | None = None
    """Only of metadata. Arrays have checksums of their own."""


class CheckpointRecord(msgspec.Struct, kw_only=True):
    """Version 1 has only the folder and the checksums, and those are numbers."""

    VERSION: ClassVar[int] = 2

    format_version: int = 1
    folder: Annotated[str, msgspec.Meta(pattern=r"^[0-9]+(-[0-9]+)?\Z")]
    run: str | None = None
    """The `identity` in its run's history."""
    checksums: dict[str, int | str]
    shapes: dict[str, tuple[int, ...]] = {}
    files: dict[str, SavedFile] = {}

    @property
    def step(self) -> int:
        return int(self.folder.partition("-")[0])

    def belongs_to(self, identity: str | None) -> bool:
        return self.run in (None, identity)


def read_step(checkpoints: UPath, step: int) -> CheckpointRecord:
    """A failure to read the file is left as it is, since that says nothing about its content."""
    path = checkpoints / f"{step}.json"
    record = parse(path.read_bytes(), path.name)
    if record.step != step:
        raise DamageError(f"{path.name} names the folder of step {record.step}")
    return record


def parse(content: bytes, name: str) -> CheckpointRecord:
    try:
        version = msgspec.json.decode(content, type=_Header).format_version
        if version > CheckpointRecord.VERSION:
            raise InputError(
                f"The checkpoint {name} has format version {version}, from a newer Quillax. "
                "Upgrade to open it."
            )
        return msgspec.json.decode(content, type=CheckpointRecord)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamageError(f"{name} is not a checkpoint's record: {error}") from None


class _Header(msgspec.Struct):
    format_version: int = 1


def recorded_steps(checkpoints: UPath) -> list[int]:
    """The steps that have a record, intact or not, oldest first."""
    names = names_in(checkpoints)
    steps = [
        int(name.removesuffix(".json"))
        for name in names
        if re.fullmatch(r"(0|[1-9][0-9]*)\.json", name)
    ]
    if is_local(checkpoints):
        steps = [step for step in steps if _is_record(checkpoints, step)]
    return sorted(steps)


def may_be_shared(checkpoints: UPath) -> bool:
    """Whether it is a symlink, whose target may also hold other people's files."""
    return is_local(checkpoints) and checkpoints.is_symlink()


def is_orbax(folder: UPath) -> bool:
    return (folder / "_CHECKPOINT_METADATA").exists()


def _is_record(checkpoints: UPath, step: int) -> bool:
    """Tell one of our records, however damaged, from someone's `2024.json`."""
    try:
        content = (checkpoints / f"{step}.json").read_bytes()
    except FileNotFoundError, IsADirectoryError:  # A running job may have just pruned it.
        return False
    if b'"folder"' in content and b'"checksums"' in content:
        return True
    if may_be_shared(checkpoints) and _is_json(content):
        return False
    return any(map(is_orbax, [checkpoints / str(step), *checkpoints.glob(f"{step}-*")]))


def _is_json(content: bytes) -> bool:
    try:
        msgspec.json.decode(content)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return False
    return True


def names_in(folder: UPath) -> list[str]:
    """Only a folder that is certainly absent counts as empty."""
    try:
        if is_local(folder):
            return os.listdir(folder.path)
        paths = folder.fs.ls(folder.path, detail=False)
        return [posixpath.basename(path.rstrip("/")) for path in paths]
    except FileNotFoundError:
        if may_be_shared(folder):  # Its disk may not be mounted.
            raise
        return []


def file_sizes(folder: UPath) -> dict[str, int]:
    """Of every file below a folder, by relative name."""
    if not is_local(folder):
        found = folder.fs.find(folder.path, detail=True)
        return {posixpath.relpath(name, folder.path): found[name]["size"] for name in found}
    sizes: dict[str, int] = {}
    for name in names_in(folder):
        path = folder / name
        if path.is_dir() and not path.is_symlink():
            sizes |= {f"{name}/{below}": size for below, size in file_sizes(path).items()}
        else:
            sizes[name] = path.stat().st_size
    return sizes


def describe_files(folder: UPath) -> dict[str, SavedFile]:
    sizes = file_sizes(folder)
    # Orbax's and Zarr's metadata: names that start with _ or a dot, and array_metadatas/.
    metadata = [name for name in sizes if re.search(r"(^|/)([_.]|array_metadatas/)", name)]
    paths = {name: f"{folder.path}/{name}" for name in metadata}
    contents = folder.fs.cat_ranges(list(paths.values()), None, None, on_error="raise")
    digests = {}
    for name, content in zip(paths, contents, strict=True):
        if isinstance(content, Exception):  # A bucket's client returns its errors.
            raise content
        digests[name] = hashlib.sha256(content).hexdigest()
    return {name: SavedFile(sizes[name], digests.get(name)) for name in sorted(sizes)}
