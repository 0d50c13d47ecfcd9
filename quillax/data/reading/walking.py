"""Expanding globs and walking folders, on a disk or in a bucket."""

import glob
import os
import posixpath
from collections.abc import Iterator
from typing import Any

from upath import UPath

from quillax.common.files import as_path, is_local, is_web, reading
from quillax.errors import InputError


def expand_glob(location: str) -> list[UPath]:
    """What a glob matches, in sorted order. Any other location stands for itself."""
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
        if outermost.isdisjoint(ancestors(name)):
            outermost.add(name)
    return [as_path(name) for name in sorted(outermost)]


def walk(folder: UPath) -> Iterator[tuple[str, dict[str, Any]]]:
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


def ancestors(name: str) -> Iterator[str]:
    """The folders that hold it, innermost first."""
    while name := name.rpartition("/")[0]:
        yield name


def common_folder(locations: list[str]) -> str:
    shared = (
        folder
        for folder in ancestors(locations[0])
        if all(location.startswith(f"{folder}/") for location in locations)
    )
    return next(shared, "")
