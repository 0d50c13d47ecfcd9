"""Orbax checkpoints, saved in the background and verified when they are read.

Orbax writes the folder `STEP`. The checkpoint exists once `STEP.json` lies beside it, with a
checksum for each array.
"""

import functools
import importlib
import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
from upath import UPath

from quillax.console import log
from quillax.errors import InputError, QuillaxError
from quillax.files import read_record, write_record

Tree = dict[str, Any]


class _Record(msgspec.Struct):
    checksums: dict[str, int]


def orbax() -> Any:
    """Imported on first use, so that a new run can do it while it compiles."""
    return importlib.import_module("orbax.checkpoint")


@jax.jit
def checksums(tree: Tree) -> jax.Array:
    """Each array's bits, summed modulo 2^32, which no sharding can change."""
    return jnp.stack([leaf.view(jnp.uint32).sum() for leaf in jax.tree.leaves(tree)])


class Checkpoints:
    def __init__(self, folder: UPath, keep: int = 1) -> None:
        self.folder, self.keep = folder, keep
        self._background = ThreadPoolExecutor(1)
        self._saving: tuple[int, Future[None]] | None = None

    @functools.cached_property
    def _orbax(self) -> Any:
        ocp = orbax()
        # Weights hardly compress, and trying would take cores from training.
        return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False))

    def steps(self) -> list[int]:
        """The steps whose save was completed, oldest first."""
        names = (entry.name for entry in self._entries())
        return sorted(int(name[:-5]) for name in names if re.fullmatch(r"\d+\.json", name))

    def save(self, step: int, tree: Tree) -> None:
        """Return once `tree` is copied off the devices. `wait` says whether it was written."""
        self.wait()
        sums = checksums(tree)
        try:
            (self.folder / f"{step}.json").unlink(missing_ok=True)
            self._orbax.save(
                str(self.folder / str(step)), args=orbax().args.PyTreeSave(tree), force=True
            )
        except Exception as error:
            raise self._failure(step, error) from error
        self._saving = step, self._background.submit(self._commit, step, _names(tree), sums)

    def wait(self, *, block: bool = True) -> None:
        """Raise if the last save has failed."""
        if self._saving and (block or self._saving[1].done()):
            (step, saving), self._saving = self._saving, None
            if error := saving.exception():
                raise self._failure(step, error) from error

    def restore_newest(self, like: Tree) -> tuple[int, Tree] | None:
        """The newest sound checkpoint, placed as `like` says. `like` may name only some arrays."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return step, self._restore(step, like)
            except Exception as error:
                if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                    raise
                log.warning(f"Passing over the damaged checkpoint of step {step}: {_cause(error)}")
        if steps:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a backup, or "
                "delete that folder to train from the start."
            )
        return None

    def _restore(self, step: int, like: Tree) -> Tree:
        expected = read_record(self.folder / f"{step}.json", _Record).checksums
        placement = orbax().checkpoint_utils.construct_restore_args(like)
        arguments = orbax().args.PyTreeRestore(like, restore_args=placement, partial_restore=True)
        tree = self._orbax.restore(str(self.folder / str(step)), args=arguments)
        for name, found in zip(_names(tree), checksums(tree).tolist(), strict=True):
            if found != expected.get(name):
                raise ValueError(f"{name} does not match its checksum")
        return tree

    def _commit(self, step: int, names: list[str], sums: jax.Array) -> None:
        self._orbax.wait_until_finished()
        if jax.process_index() == 0:
            record = _Record(dict(zip(names, sums.tolist(), strict=True)))
            write_record(self.folder / f"{step}.json", record)
            self._prune(step)

    def _prune(self, newest: int) -> None:
        """Delete old checkpoints, and what interrupted saves left behind."""
        steps = self.steps()
        for step in [step for step in steps if step <= newest][: -self.keep]:
            (self.folder / f"{step}.json").unlink()
            steps.remove(step)
        kept = {f"{step}{ending}" for step in steps for ending in ("", ".json")}
        for entry in self._entries():
            if entry.name not in kept and re.fullmatch(
                r"\d+(\.orbax.*)?|\..*\.partial", entry.name
            ):
                entry.fs.rm(entry.path, recursive=True)

    def _entries(self) -> list[UPath]:
        return list(self.folder.iterdir()) if self.folder.exists() else []

    def _failure(self, step: int, error: BaseException) -> QuillaxError:
        earlier = [each for each in self.steps() if each < step]
        state = f"The newest good step is {earlier[-1]}" if earlier else "No step is saved yet"
        return QuillaxError(
            f"Could not save step {step} in {self.folder}: {_cause(error)}\n{state}."
        )


def _names(tree: Tree) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


def _cause(error: BaseException) -> str:
    """TensorStore's messages end in pages of bracketed detail."""
    text = str(error) or type(error).__name__
    return re.split(r" \[(?!OS error)|\n", text)[0][:400]
