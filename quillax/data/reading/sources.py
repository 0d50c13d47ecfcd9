"""Which files a path stands for."""

import contextlib
import contextvars
import os
import posixpath
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from upath import UPath

from quillax.common.console import log
from quillax.common.files import (
    DATA_MARKER,
    RUN_MARKER,
    SWEEP_MARKER,
    as_path,
    is_web,
    reading,
    shown,
)
from quillax.data.reading import formats
from quillax.data.reading.formats import Kind, SourceFile
from quillax.data.reading.splits import (
    Splits,
    is_dataset_listing,
    is_hub_shard,
    is_paperwork,
    splits_of,
    splits_of_matches,
    splits_of_token_files,
)
from quillax.data.reading.unpacking import open_content
from quillax.data.reading.walking import ancestors, common_folder, expand_glob, walk
from quillax.errors import InputError

RULES = 2
"""The version of the rules by which files are chosen and read. A run records it, and keeps to it.

Rules 1 know no splits, tables or Arrow files, and read any other file that is named as text.
"""

_rules = contextvars.ContextVar("rules", default=RULES)
_MARKERS = (DATA_MARKER, RUN_MARKER, SWEEP_MARKER)

# What file systems report that changes when a file's content does.
_VERSION_KEYS = ("mtime", "created", "ETag", "etag", "Last-Modified")


@contextlib.contextmanager
def following_rules(version: int) -> Iterator[None]:
    """Find and read data as a run did that recorded this version."""
    token = _rules.set(version)
    try:
        yield
    finally:
        _rules.reset(token)


def current_rules() -> int:
    return _rules.get()


@dataclass
class Found:
    """What some paths hold, in order."""

    documents: list[SourceFile] = field(default_factory=list)
    token_files: list[SourceFile] = field(default_factory=list)
    prepared: list[UPath] = field(default_factory=list)
    validation: list[SourceFile] = field(default_factory=list)
    """The validation splits of datasets. They are not among the documents."""

    def add(self, file: SourceFile) -> None:
        (self.token_files if file.kind == "tokens" else self.documents).append(file)


def find(locations: Sequence[str], *, quietly: bool = False, held_out: bool = False) -> Found:
    """Expand files, folders, globs and URLs.

    A dataset stands for its train split, or with `held_out` for validation, else test.
    """
    if not locations:
        raise InputError("No data was given. Name some text with --data.")
    found = Found()
    for paths, is_glob in _groups(locations):
        if current_rules() > 1 and (folder := _dataset_folder_of(paths)):
            paths = [folder]
        entries = list(map(_folder_or_file, paths))
        files = [entry for entry in entries if isinstance(entry, SourceFile)]
        unread, validation = _other_splits(files, is_glob, quietly, held_out)
        found.validation += validation
        for entry in entries:
            if not isinstance(entry, SourceFile):
                with reading(entry):
                    _add_folder(found, entry, quietly, held_out)
            elif entry not in unread:
                found.add(entry)
    return found


def _groups(locations: Sequence[str]) -> Iterator[tuple[list[UPath], bool]]:
    """What each glob matches, and the named paths that lie together, as a shell's glob leaves them.

    Each group comes with whether it is a glob's.
    """
    named: list[UPath] = []
    for location in locations:
        with reading(location):
            paths = expand_glob(location)
        is_glob = paths != [as_path(location)]
        if named and (is_glob or _home_of(paths[0]) != _home_of(named[0])):
            yield named, False
            named = []
        if is_glob:
            yield paths, True
        else:
            named += paths
    if named:
        yield named, False


def _home_of(path: UPath) -> str:
    """The folder that would hold its other splits. `save_to_disk` gives each split a folder."""
    folder, name = posixpath.split(shown(path))
    return posixpath.dirname(folder) if name.startswith("data-") and is_hub_shard(name) else folder


def _folder_or_file(path: UPath) -> UPath | SourceFile:
    with reading(path):
        info = path.fs.info(path.path)
        if info["type"] == "directory":
            return path
        if info["type"] == "file":
            return _named_file(str(path), info)
    raise InputError(f"{shown(path)} is a pipe or a device. Save the text to a file.")


def _dataset_folder_of(paths: list[UPath]) -> UPath | None:
    """The folder, if these are everything in a dataset's, as `dataset/*` gives."""
    folder, names = paths[0].parent, {path.name for path in paths}
    if len(names) < 2 or is_web(folder) or any(path.parent != folder for path in paths):
        return None
    with reading(folder):
        if not is_dataset_listing(folder, names):
            return None
        visible = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    return folder if names >= visible else None


def _other_splits(
    group: list[SourceFile], is_glob: bool, quietly: bool, held_out: bool
) -> tuple[set[SourceFile], list[SourceFile]]:
    """If these files are a dataset's splits, those not to read, and those to validate on.

    A glob that the shell expanded looks like named files. Nobody types the names of a dataset's
    shards, so those count as a glob's, and so do token files. Other named files are all read.
    """
    if current_rules() == 1 or len(group) < 2:
        return set(), []
    root = common_folder([shown(file.location) for file in group])
    files = {shown(file.location).removeprefix(f"{root}/"): file for file in group}
    matched = [
        name
        for name, file in files.items()
        if is_glob or file.kind == "tokens" or is_hub_shard(name)
    ]
    if splits := splits_of_matches(matched):
        chosen, validation = _chosen_files(root, matched, splits, quietly, held_out)
        unread = {files[name] for name in set(matched) - set(chosen)}
        return unread, [files[name] for name in validation]
    if not (quietly or held_out) and (splits := splits_of_matches(list(files))) and splits.test:
        log.warning(
            f"{splits.test[0]} is read with the train split, because it is named. To keep the "
            "splits apart, name their folder or quote the glob."
        )
    return set(), []


def apart_from(files: list[SourceFile], held_out: list[SourceFile]) -> list[SourceFile]:
    """The files to train on, when a folder or a glob also covers those for validation."""

    def identity(file: SourceFile) -> str:
        return file.location if "://" in file.location else os.path.realpath(file.location)

    held = set(map(identity, held_out))
    rest = [file for file in files if identity(file) not in held] if held else files
    if 0 < len(rest) < len(files):
        log.info(f"Left {len(files) - len(rest):,} validation files out of training.")
    return rest or files


def _named_file(location: str, info: dict[str, Any]) -> SourceFile:
    if current_rules() == 1:
        return source_file(location, info, _first_kind(location) or "verbatim")
    file = source_file(location, info, formats.kind_by_name(location))
    if file.kind:
        return file
    with open_content(file) as content:
        kind = formats.kind_by_name(content.name) or formats.kind_by_content(content.head)
    return file._replace(kind=kind)


def _first_kind(name: str) -> Kind | None:
    kind = formats.first_release_kind(name)
    return "verbatim" if kind == "text" else kind


def _add_folder(found: Found, folder: UPath, quietly: bool, held_out: bool) -> None:
    if (folder / DATA_MARKER).exists():
        found.prepared.append(folder)
        return
    entries = dict(walk(folder))
    files = _readable_files(folder, entries)
    skipped = len(entries) - len(files)
    is_only_paperwork = skipped and current_rules() > 1 and all(map(is_paperwork, files))
    if not files or is_only_paperwork:
        raise InputError(
            f"{folder} holds no file with a known ending, such as .txt, .jsonl or .parquet "
            f"({len(entries):,} skipped). Unpack any archive. To read other files, name them "
            "or use a glob."
        )
    if skipped and not quietly:
        log.info(f"Skipped {skipped:,} of the files in {folder}: not a kind that is read.")
    if current_rules() > 1 and (copies := _copies(files)):
        files = {name: file for name, file in files.items() if name not in copies}
        if not quietly:
            log.info(f"Skipped copies of other files in {folder}: {_listed(sorted(copies))}.")

    names = list(files)
    if current_rules() == 1:
        splits = Splits(names)
    elif files[names[0]].kind == "tokens":
        splits = splits_of_token_files(names)
    else:
        splits = splits_of(folder, names)
    chosen, validation = _chosen_files(str(folder), names, splits, quietly, held_out)
    has_others = any(files[name].kind != "table" for name in chosen)
    for name in chosen:
        found.add(files[name]._replace(is_optional=has_others and files[name].kind == "table"))
    found.validation += [files[name] for name in validation]


def _readable_files(folder: UPath, entries: dict[str, dict[str, Any]]) -> dict[str, SourceFile]:
    """Those of a known kind, in sorted order: all of them tokens, or none."""
    kind_of = _first_kind if current_rules() == 1 else formats.kind_by_name
    # Runs and prepared data are often kept beside the text that they came from.
    own = {above for above, name in map(posixpath.split, entries) if name in _MARKERS}
    files = {
        name: source_file(f"{str(folder).rstrip('/')}/{name}", entries[name], kind)
        for name in sorted(entries)
        if (kind := kind_of(name))
        and entries[name]["type"] == "file"
        and own.isdisjoint(ancestors(name))
    }
    documents = {name: file for name, file in files.items() if file.kind != "tokens"}
    tokens = {name: file for name, file in files.items() if file.kind == "tokens"}
    bins = {name: file for name, file in tokens.items() if formats.ending_of(name) == ".bin"}
    # nanoGPT leaves its text and its script beside train.bin. Other .bin files among text are
    # something else, such as firmware or weights.
    if any("train" in posixpath.basename(name) for name in bins):
        return bins
    return documents or bins or tokens


def _copies(files: dict[str, SourceFile]) -> set[str]:
    """`split` leaves the whole file beside its pieces, and `gzip -k` beside the compressed one."""
    copies, pieces = set(), defaultdict(list)
    for name in files:
        stem, ending = posixpath.splitext(name)
        if ending in formats.COMPRESSIONS and stem in files:
            copies.add(name)
        elif formats.is_shard(name):
            pieces[formats.SHARD_NUMBER.sub("", name)].append(name)
    for whole, names in pieces.items():
        # A log and its rotations have such names too, but their sizes do not add up.
        if whole in files and sum(files[name].size for name in names) == files[whole].size:
            copies.update(names)
    return copies


def _chosen_files(
    place: str, names: list[str], splits: Splits, quietly: bool, held_out: bool
) -> tuple[list[str], list[str]]:
    """The names of the files to read, and of those to validate on."""
    order = ["validation", "test", "train"] if held_out else ["train", "validation", "test"]
    present = [split for split in order if getattr(splits, split)]
    if not present or (not held_out and present == ["validation", "test"]):
        raise InputError(f"{place} is a dataset with no train split. Name the files to read.")
    split = present[0]
    chosen, validation = getattr(splits, split), splits.validation if split == "train" else []
    if len(chosen) < len(names) and not quietly:
        sentences = [f"{place} is a dataset. Reading its {split} split: {_listed(chosen)}."]
        if validation:
            sentences.append(f"Its validation split is {_listed(validation)}.")
        if left_out := sorted({*names} - {*chosen, *validation}):
            sentences.append(f"Left out: {_listed(left_out)}.")
        log.info(" ".join(sentences))
    return chosen, validation


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")


def source_file(location: str, info: dict[str, Any], kind: Kind | None) -> SourceFile:
    version = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
    # A server that tells no version is read afresh each time.
    return SourceFile(location, info["size"] or 0, version or uuid.uuid4().hex, kind)
