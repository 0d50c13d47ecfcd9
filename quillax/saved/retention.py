"""Deleting checkpoints, and nothing else. Only a job's first host does any of this.

The folder may be a link to one that holds other things, so a name proves nothing. What may be
deleted is named by one of this run's records, or by a `.FOLDER.pending` marker. That is written
before a save or a deletion begins, so the next save can clear up after a kill.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Collection

from upath import UPath

from quillax.common.files import is_local
from quillax.common.records import write_record
from quillax.errors import InputError
from quillax.saved.checkpoint_record import (
    CheckpointRecord,
    DamageError,
    file_sizes,
    is_orbax,
    may_be_shared,
    names_in,
    parse,
    read_step,
    recorded_steps,
)

_ORBAX_TEMPORARY = ".orbax-checkpoint-tmp"


def folder_name(step: int, suffix: int) -> str:
    return f"{step}-{suffix}" if suffix else str(step)


class Retention:
    def __init__(self, checkpoints: UPath, identity: str | None) -> None:
        self.folder, self.identity = checkpoints, identity

    def reserve(self, step: int) -> int:
        """Make way for a save, and return the suffix of a folder name that is free."""
        self.discard(step)
        self.clear_pending()
        names = names_in(self.folder)
        if f"{step}.json" in names:
            raise FileExistsError(f"{step}.json is there already, and this run did not write it")
        if (
            str(step) in names
            and not may_be_shared(self.folder)
            and is_orbax(self.folder / str(step))
        ):
            self._remove(self.folder / str(step))  # Ours, though its record has gone.
            names.remove(str(step))
        # In a bucket, a name of its own cannot mix with another job's try at this step.
        can_use_plain_name = is_local(self.folder) and str(step) not in names
        suffix = 0 if can_use_plain_name else 1 + secrets.randbits(30)
        self._mark_pending(CheckpointRecord(folder=folder_name(step, suffix), checksums={}))
        return suffix

    def prune(self, newest: int, keep: int, keep_every: int | None) -> None:
        older = [step for step in recorded_steps(self.folder) if step <= newest]
        for step in older[:-keep]:
            if not (keep_every and step % keep_every == 0):
                self.discard(step)
        self.clear_pending()

    def discard(self, step: int) -> None:
        """Remove a checkpoint's record, if it is this run's. `clear_pending` deletes its files."""
        try:
            record = read_step(self.folder, step)
        except FileNotFoundError, IsADirectoryError:
            return
        except DamageError:
            if step not in recorded_steps(self.folder):
                return
            record = CheckpointRecord(folder=str(step), checksums={})
        if not record.belongs_to(self.identity):
            return
        if record.checksums or is_orbax(self.folder / record.folder):
            self._mark_pending(record)
        (self.folder / f"{step}.json").unlink(missing_ok=True)

    def clear_pending(self) -> None:
        """Delete what was discarded, and what interrupted saves left behind."""
        for name in names_in(self.folder):
            if re.fullmatch(r"\.[0-9]+(-[0-9]+)?\.pending", name):
                # A bucket can list what is gone, and a job that was taken over may prune too.
                with contextlib.suppress(FileNotFoundError, InputError):
                    self._finish_pending(self.folder / name)
            elif not may_be_shared(self.folder) and _is_temporary(name):
                self._remove(self.folder / name)

    def _finish_pending(self, marker: UPath) -> None:
        record = parse(marker.read_bytes(), marker.name)
        if not record.belongs_to(self.identity):
            return
        if not self._is_recorded(record):
            self._remove(self.folder / f"{record.folder}{_ORBAX_TEMPORARY}")
            self._remove(self.folder / record.folder, only=record.files)
        marker.unlink(missing_ok=True)

    def _is_recorded(self, record: CheckpointRecord) -> bool:
        try:
            return read_step(self.folder, record.step).folder == record.folder
        except FileNotFoundError:
            return False

    def _mark_pending(self, record: CheckpointRecord) -> None:
        record.run = self.identity
        write_record(self.folder / f".{record.folder}.pending", record)

    def _remove(self, path: UPath, only: Collection[str] = ()) -> None:
        """With `only`, any other file that someone has put there stays."""
        with contextlib.suppress(FileNotFoundError):
            if is_local(path) and path.is_symlink():  # Someone has moved it away to keep it.
                return
            present = set(file_sizes(path)) if only else set()
            if present.issubset(only):
                path.fs.rm(path.path, recursive=True)
                return
            for name in present.intersection(only):
                (path / name).unlink(missing_ok=True)
            if is_local(path):
                for subfolder, _, _ in os.walk(path.path, topdown=False):
                    with contextlib.suppress(OSError):  # It is not empty.
                        os.rmdir(subfolder)


def _is_temporary(name: str) -> bool:
    """As Orbax and `atomic_writer` name what they have not finished."""
    return bool(re.fullmatch(rf"[0-9]+{_ORBAX_TEMPORARY}|\.[0-9a-f]{{32}}\.partial", name))
