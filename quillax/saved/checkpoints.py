"""Orbax checkpoints, saved in the background and verified when they are read.

A checkpoint exists once `STEP.json` does. That names Orbax's folder, and has a checksum for each
array in it.
"""

import contextlib
import functools
import importlib
import re
import secrets
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import msgspec
from etils import epath

from quillax import cluster
from quillax.console import log
from quillax.errors import InputError, QuillaxError, is_out_of_memory
from quillax.files import is_local
from quillax.records import read_record, write_record
from quillax.saved import staging
from quillax.saved.run_folder import RunFolder

Tree = dict[str, Any]


class _Record(msgspec.Struct):
    folder: Annotated[str, msgspec.Meta(pattern=r"^\d+(-\d+)?$")]
    checksums: dict[str, int]


def orbax() -> Any:
    """Imported on first use, so that a new run can do it while it compiles."""
    return importlib.import_module("orbax.checkpoint")


@jax.jit
def checksums(tree: Tree) -> jax.Array:
    """Each array's bits, summed modulo 2^32, which no sharding can change."""
    return jnp.stack([leaf.view(jnp.uint32).sum() for leaf in jax.tree.leaves(tree)])


class Checkpoints:
    """Keeps the newest `keep`, and every step that is a multiple of `keep_every`."""

    def __init__(self, run: RunFolder, keep: int = 1, keep_every: int | None = None) -> None:
        self.run, self.folder, self.keep, self.keep_every = run, run.checkpoints, keep, keep_every
        self._background = ThreadPoolExecutor(1)
        self._saving: tuple[int, Future[None]] | None = None

    def save(self, step: int, tree: Tree) -> None:
        """Return once `tree` is copied off the devices. `wait` says whether it was written."""
        self.wait()
        cluster.on_first(self.run.check_owner)
        sums = checksums(tree)
        try:
            if is_local(self.folder):
                target = Path(self.folder.path, str(step))
                (self.folder / f"{step}.json").unlink(missing_ok=True)
            else:
                # A name of its own, so that it cannot mix with another job's try at this step.
                target = Path(tempfile.mkdtemp(), f"{step}-{cluster.vote(secrets.randbits(31))[0]}")
            self._writer.save(target, args=orbax().args.PyTreeSave(tree), force=True)
        except Exception as error:
            raise self._failure(step, error) from error
        self._saving = step, self._background.submit(self._commit, step, target, _names(tree), sums)

    def wait(self, *, block: bool = True) -> None:
        """Raise if the last save has failed."""
        if self._saving and (block or self._saving[1].done()):
            (step, saving), self._saving = self._saving, None
            if error := saving.exception():
                raise self._failure(step, error) from error

    def restore(self, like: Tree, step: int | None = None) -> tuple[int, Tree] | None:
        """That step, or the newest sound one, placed as `like` says. `like` may omit arrays."""
        steps = self.run.saved_steps() if step is None else [step]
        # A model loaded on one host of a job is that host's own affair.
        alone = jax.tree.leaves(like)[0].sharding.is_fully_addressable
        for each in reversed(steps):
            tree, damage = None, ""
            try:
                record = read_record(self.folder / f"{each}.json", _Record)
                tree = self._read(record.folder, like)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                damage = _cause(error)
            if not alone and cluster.vote(bool(damage))[0]:
                damage = damage or "another host could not read it"
            if tree is not None and not (damage := damage or _mismatch(tree, record)):
                return each, tree
            log.warning(f"Passing over the damaged checkpoint of step {each}: {damage}")
        if steps:
            raise InputError(
                f"No checkpoint in {self.folder} that could be used is sound. Restore one from a "
                "backup, or delete that folder to train from the start."
            )
        return None

    @functools.cached_property
    def _writer(self) -> Any:
        ocp, local = orbax(), is_local(self.folder)
        hosts = ocp.options.MultiprocessingOptions(primary_host=0 if local else None)
        handler = ocp.PyTreeCheckpointHandler(
            # Weights hardly compress, and trying would take cores from training.
            use_compression=False,
            use_ocdbt=local,
            multiprocessing_options=hosts,
        )
        return ocp.AsyncCheckpointer(handler, multiprocessing_options=hosts)

    def _read(self, name: str, like: Tree) -> Tree:
        ocp = orbax()
        placement = ocp.checkpoint_utils.construct_restore_args(like)
        arguments = ocp.args.PyTreeRestore(like, restore_args=placement, partial_restore=True)
        with contextlib.ExitStack() as stack:
            source = (self.folder / name).path
            if not is_local(self.folder):
                source = stack.enter_context(tempfile.TemporaryDirectory())
                wanted = dict(zip(_names(like), jax.tree.leaves(like), strict=True))
                staging.download(self.folder / name, Path(source), wanted)
            # A checkpointer would wait for all hosts, even one whose read has failed.
            return ocp.PyTreeCheckpointHandler().restore(epath.Path(source), args=arguments)

    def _commit(self, step: int, target: Path, names: list[str], sums: jax.Array) -> None:
        try:
            self._writer.wait_until_finished()
            if not is_local(self.folder):
                staging.upload(target, self.folder / target.name)
        finally:
            if not is_local(self.folder):
                shutil.rmtree(target.parent, ignore_errors=True)
        if cluster.is_first():
            self.run.check_owner()
            record = _Record(target.name, dict(zip(names, sums.tolist(), strict=True)))
            write_record(self.folder / f"{step}.json", record)
            self._prune(step, target.name)

    def _prune(self, newest: int, newest_folder: str) -> None:
        """Delete old checkpoints, record first, and what interrupted saves left behind."""
        steps = self.run.saved_steps()
        for step in [step for step in steps if step <= newest][: -self.keep]:
            if not (self.keep_every and step % self.keep_every == 0):
                (self.folder / f"{step}.json").unlink(missing_ok=True)
                steps.remove(step)
        for entry in list(self.folder.iterdir()):
            if match := re.fullmatch(r"(\d+)(-\d+|\.orbax.*)?|\..*\.partial", entry.name):
                step = int(match[1] or -1)
                if step not in steps or (step == newest and entry.name != newest_folder):
                    # A bucket can list what is gone, and a job that was taken over may prune too.
                    with contextlib.suppress(FileNotFoundError):
                        entry.fs.rm(entry.path, recursive=True)

    def _failure(self, step: int, error: BaseException) -> QuillaxError:
        if isinstance(error, QuillaxError):
            return error
        message = f"Could not save step {step} in {self.folder}: {_cause(error)}"
        return QuillaxError(f"{message}\n{self.run.newest_good_step(before=step)}")


def _mismatch(tree: Tree, record: _Record) -> str:
    sums = zip(_names(tree), checksums(tree).tolist(), strict=True)
    wrong = (name for name, found in sums if found != record.checksums.get(name))
    return next((f"{name} does not match its checksum" for name in wrong), "")


def _names(tree: Tree) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


def _cause(error: BaseException) -> str:
    """TensorStore's messages quote long paths, and end in pages of bracketed detail."""
    while error.__cause__:  # Orbax wraps them in one that says less.
        error = error.__cause__
    text = re.sub(r'"/[^"]*/([^"/]+/?)"', r'"\1"', str(error) or type(error).__name__)
    return re.split(r" \[(?!OS error)|\n", text)[0][:600]
