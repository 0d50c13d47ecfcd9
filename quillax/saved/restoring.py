"""Reading one checkpoint onto the devices, and verifying it there."""

import contextlib
import importlib
import tempfile
from pathlib import Path
from typing import Any

import jax
from etils import epath
from upath import UPath

from quillax import cluster
from quillax.common.files import is_local
from quillax.errors import InputError, QuillaxError, is_out_of_memory
from quillax.saved import checksums, damage, staging
from quillax.saved.checkpoint_record import CheckpointRecord, DamageError, read_step
from quillax.saved.checksums import Tree, array_names


def orbax() -> Any:
    """Orbax's module. It is imported on first use, which a new run overlaps with compiling."""
    return importlib.import_module("orbax.checkpoint")


def is_local_to_host(target: Tree) -> bool:
    """Whether these arrays lie on this host alone, so that no other host takes part."""
    return jax.tree.leaves(target)[0].sharding.is_fully_addressable


def read_verified(checkpoints: UPath, step: int, target: Tree, identity: str | None) -> Tree:
    """Raises `DamageError` only with proof, and then on every host that takes part."""
    is_single_host = is_local_to_host(target)

    def on_any_host(condition: bool) -> bool:
        return condition if is_single_host else bool(cluster.all_reduce_max(condition)[0])

    record = tree = failure = None
    try:
        record = read_step(checkpoints, step)
        _check_compatible(record, target, identity, checkpoints)
        tree = _read(checkpoints / record.folder, target)
    except Exception as error:
        failure = error
    if not on_any_host(failure is not None):
        assert record is not None and tree is not None
        _check_arrays(tree, record)
        return tree

    proof = None
    try:
        proof = _proof_of_damage(
            checkpoints, record, failure, compares_files=is_single_host or cluster.is_first()
        )
    except Exception as error:  # The files cannot even be examined, which Orbax says less clearly.
        failure = error
    if on_any_host(proof is not None):
        raise DamageError(proof or "another host found damage in its part")
    if failure and (isinstance(failure, InputError) or is_out_of_memory(failure)):
        raise failure
    cause = damage.cause(failure) if failure else "another host could not read it"
    raise QuillaxError(
        f"Could not read step {step} in {checkpoints}: {cause}\n"
        "That is no proof of damage, so nothing was changed. Try again once it can be read."
    ) from failure


def _check_compatible(
    record: CheckpointRecord, target: Tree, identity: str | None, checkpoints: UPath
) -> None:
    if not record.belongs_to(identity):
        raise InputError(
            f"Step {record.step} in {checkpoints} was saved by another run. "
            "Give each run a folder of checkpoints of its own."
        )
    for name, leaf in zip(array_names(target), jax.tree.leaves(target), strict=True):
        is_saved = name in record.checksums or name in record.shapes
        if not is_saved or record.shapes.get(name, leaf.shape) != leaf.shape:
            raise InputError(
                f"Step {record.step} in {checkpoints} does not fit the run's settings: "
                f"it has no {name} of shape {leaf.shape}."
            )


def _read(folder: UPath, target: Tree) -> Tree:
    ocp = orbax()
    placement = ocp.checkpoint_utils.construct_restore_args(target)
    arguments = ocp.args.PyTreeRestore(target, restore_args=placement, partial_restore=True)
    with contextlib.ExitStack() as stack:
        source = folder.path
        if not is_local(folder):
            source = stack.enter_context(tempfile.TemporaryDirectory())
            wanted = dict(zip(array_names(target), jax.tree.leaves(target), strict=True))
            staging.download(folder, Path(source), wanted)
        # A checkpointer would wait for all hosts, even one whose read has failed.
        tree = ocp.PyTreeCheckpointHandler().restore(epath.Path(source), args=arguments)
    # Orbax leaves out, without a word, an array that its metadata does not list.
    for name, leaf in zip(array_names(target), jax.tree.leaves(tree), strict=True):
        if not isinstance(leaf, jax.Array):
            raise FileNotFoundError(f"{name} is missing")
    return tree


def _check_arrays(tree: Tree, record: CheckpointRecord) -> None:
    if record.format_version == 1:
        found = checksums.word_sums(tree).tolist()
    else:
        found = checksums.as_text(checksums.hashes(tree))
    for name, checksum in zip(array_names(tree), found, strict=True):
        if checksum != record.checksums.get(name):
            raise DamageError(f"{name} does not match its checksum")


def _proof_of_damage(
    checkpoints: UPath,
    record: CheckpointRecord | None,
    failure: Exception | None,
    *,
    compares_files: bool,
) -> str | None:
    """Only one host compares the files, since another's view of a disk may lag."""
    if isinstance(failure, DamageError):
        return str(failure)
    if record is None or isinstance(failure, InputError):
        return None
    folder = checkpoints / record.folder
    if compares_files and (difference := damage.altered_file(folder, record)):
        return difference
    if failure and damage.proves_damage(failure, folder, record):
        return damage.cause(failure)
    return None
