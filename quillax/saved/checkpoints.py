"""Orbax checkpoints, saved in the background and verified when they are read.

A checkpoint exists once `STEP.json` does. That names Orbax's folder, and has a checksum for each
array in it.
"""

import contextlib
import functools
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from quillax import cluster
from quillax.common.console import log
from quillax.common.files import is_local, writing
from quillax.common.records import write_record
from quillax.errors import QuillaxError
from quillax.saved import checksums, damage, staging
from quillax.saved.checkpoint_record import CheckpointRecord, DamageError, describe_files
from quillax.saved.checksums import Tree, array_names
from quillax.saved.restoring import is_local_to_host, orbax, read_verified
from quillax.saved.retention import Retention, folder_name
from quillax.saved.run_folder import RunFolder


class Checkpoints:
    """Keeps the newest `keep`, and every step that is a multiple of `keep_every`."""

    def __init__(self, run: RunFolder, keep: int = 1, keep_every: int | None = None) -> None:
        self.run_folder = run
        self.folder = run.checkpoints
        self.keep = keep
        self.keep_every = keep_every
        self._background = ThreadPoolExecutor(1)
        self._saving: tuple[int, Future[None]] | None = None
        self._damaged: list[int] = []

    def save(self, step: int, tree: Tree) -> None:
        """Return once `tree` is copied off the devices. `wait` says whether it was written."""
        self.wait()
        suffix = cluster.on_first(lambda: self._reserve(step))
        # Broadcast it from the first host. The others have None.
        (shared_suffix,) = cluster.all_reduce_max(suffix or 0)
        name = folder_name(step, shared_suffix)
        hashes = checksums.hashes(tree)
        leaves = zip(array_names(tree), jax.tree.leaves(tree), strict=True)
        shapes = {array: leaf.shape for array, leaf in leaves}
        with contextlib.ExitStack() as temporary:
            try:
                write_path = Path(self.folder.path, name)
                if not is_local(self.folder):
                    write_path = Path(tempfile.mkdtemp(), name)
                    temporary.callback(shutil.rmtree, write_path.parent, ignore_errors=True)
                self._writer.save(write_path, args=orbax().args.PyTreeSave(tree))
            except Exception as error:
                raise self._clean_up_failed_save(step, error) from error
            commit = functools.partial(self._commit, step, write_path, shapes, hashes)
            self._saving = step, self._background.submit(commit, temporary.pop_all())

    def wait(self, *, block: bool = True) -> None:
        """Raise if the last save has failed."""
        if self._saving and (block or self._saving[1].done()):
            step, saving = self._saving
            self._saving = None
            if error := saving.exception():
                raise self._clean_up_failed_save(step, error) from error

    def restore(self, target: Tree, step: int | None = None) -> tuple[int, Tree]:
        """That step, or else the newest, with the shapes and shardings of `target`.

        Arrays that `target` omits are not read.
        """
        chosen = self.run_folder.require_step(step)
        try:
            return chosen, self._read_verified(chosen, target)
        except QuillaxError as error:
            newest = max(self.run_folder.saved_steps(), default=chosen)
            if step is None and is_local_to_host(target) and newest > chosen:
                return self.restore(
                    target
                )  # A running job has saved again, and may have pruned it.
            if not isinstance(error, DamageError):
                raise
            raise DamageError(self._damage_message(chosen, error)) from None

    def restore_newest_intact(self, target: Tree) -> tuple[int, Tree]:
        """Skips a step only if it is provably corrupt. A mere read error is raised."""
        for step in reversed(self.run_folder.saved_steps()):
            try:
                return step, self._read_verified(step, target)
            except DamageError as error:
                log.warning(f"Passing over the damaged checkpoint of step {step}: {error}")
                self._damaged.append(step)
        raise DamageError(
            f"No checkpoint in {self.folder} is sound. Restore one from a backup, or train in a "
            "new folder."
        )

    def discard_after(self, step: int) -> None:
        """For a rewind. Newest first, so that a kill leaves a run that can resume."""
        later = [each for each in self.run_folder.saved_steps() if each > step]
        with writing(self.folder):
            for each in reversed(later):
                self._retention.discard(each)
            self._retention.clear_pending()

    @functools.cached_property
    def _retention(self) -> Retention:
        return Retention(self.folder, self.run_folder.settings().history.identity)

    @functools.cached_property
    def _writer(self) -> Any:
        ocp = orbax()
        local = is_local(self.folder)
        hosts = ocp.options.MultiprocessingOptions(primary_host=0 if local else None)
        handler = ocp.PyTreeCheckpointHandler(
            # Weights hardly compress, and trying would take cores from training.
            use_compression=False,
            use_ocdbt=local,
            multiprocessing_options=hosts,
        )
        return ocp.AsyncCheckpointer(handler, multiprocessing_options=hosts)

    def _reserve(self, step: int) -> int:
        self.run_folder.check_lock_still_held()
        try:
            return self._retention.reserve(step)
        except Exception as error:
            raise self._save_failure(step, error) from error

    def _commit(
        self,
        step: int,
        write_path: Path,
        shapes: dict[str, tuple[int, ...]],
        hashes: checksums.Words,
        temporary: contextlib.ExitStack,
    ) -> None:
        with temporary:
            self._writer.wait_until_finished()
            if not is_local(self.folder):
                staging.upload(write_path, self.folder / write_path.name)
        if not cluster.is_first():
            return
        record = CheckpointRecord(
            format_version=CheckpointRecord.VERSION,
            folder=write_path.name,
            run=self._retention.identity,
            checksums=dict(zip(shapes, checksums.as_text(hashes), strict=True)),
            shapes=shapes,
            files=describe_files(self.folder / write_path.name),
        )
        self.run_folder.check_lock_still_held()
        write_record(self.folder / f"{step}.json", record)
        try:
            self._prune(step)
        except OSError as error:
            log.warning(f"Step {step} is saved, but an old checkpoint was not deleted: {error}")

    def _prune(self, newest: int) -> None:
        # Damaged checkpoints must not count among those that are kept.
        for step in set(self._damaged) - {newest}:
            self._retention.discard(step)
        self._damaged.clear()
        self._retention.prune(newest, self.keep, self.keep_every)

    def _clean_up_failed_save(self, step: int, error: BaseException) -> QuillaxError:
        """Clear a failed save away. If other hosts may still be writing, the next save will."""
        if jax.process_count() == 1:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                self.run_folder.check_lock_still_held()
                self._retention.clear_pending()
        return self._save_failure(step, error)

    def _save_failure(self, step: int, error: BaseException) -> QuillaxError:
        if isinstance(error, QuillaxError):
            return error
        message = f"Could not save step {step} in {self.folder}: {damage.cause(error)}"
        with contextlib.suppress(QuillaxError):  # The folder may be out of reach altogether.
            message += f"\n{self.run_folder.newest_good_step(before=step)}"
        return QuillaxError(message)

    def _read_verified(self, step: int, target: Tree) -> Tree:
        return read_verified(self.folder, step, target, self._retention.identity)

    def _damage_message(self, step: int, error: DamageError) -> str:
        message = f"The checkpoint of step {step} in {self.folder} is damaged: {error}."
        if earlier := [each for each in self.run_folder.saved_steps() if each < step]:
            return (
                f"{message}\nRestore it from a backup, or add --rewind {earlier[-1]} to the run's "
                f"own command. To use step {earlier[-1]} as it is, move {step}.json away."
            )
        return f"{message}\nRestore it from a backup."
