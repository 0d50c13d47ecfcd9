"""A failure is not damage, damage is never missed, and only a run's own files are deleted."""

import errno
import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from upath import UPath

import quillax
from quillax.cli import main
from quillax.saved import checkpoints, checksums, run_folder
from tests.helpers import (
    assert_same_run,
    fit,
    saved_state,
    saved_steps,
    snapshot,
    toy_config,
    toy_flags,
)

# Once one read has failed, Orbax abandons the others.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
)

SAVING = {"save_every": 5}
STORED = Path(__file__).parents[1] / "stored" / "version-1"


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("stopped")
    fit(folder, text_file, 15, train=SAVING)
    return folder


@pytest.fixture
def run(tmp_path, stopped):
    """Saved at steps 5, 10 and 15 of 20."""
    return shutil.copytree(stopped, tmp_path / "run")


def train(run, text_file, *flags):
    settings = map(str, toy_flags(text_file, train=SAVING))
    return main(["train", str(run), *settings, "--mesh.data=1", *flags])


def failing_reads(error, *steps):
    restore = ocp.PyTreeCheckpointHandler.restore

    def failing(self, folder, *arguments, **options):
        if int(folder.name) in steps:
            raise error
        return restore(self, folder, *arguments, **options)

    return mock.patch.object(ocp.PyTreeCheckpointHandler, "restore", failing)


@pytest.mark.parametrize(
    "error",
    [
        PermissionError(errno.EACCES, "Permission denied"),
        ValueError("RESOURCE_EXHAUSTED: Error opening [OS error 24: EMFILE Too many open files]"),
        FileNotFoundError("a disk that was away for a moment"),
        RuntimeError("can't start new thread"),
    ],
    ids=["permissions", "descriptors", "absent", "unknown"],
)
@pytest.mark.parametrize("steps", [(10, 15), (5, 10, 15)])
def test_an_unreadable_checkpoint_changes_nothing(run, text_file, capsys, error, steps):
    before, out = snapshot(run), run.parent / "out"
    with failing_reads(error, *steps):
        assert train(run, text_file, "--train.log-every=2") == 1
        assert train(run, text_file, "--rewind=10") == 1
        assert main(["export", str(run), str(out)]) == 1
    notes = capsys.readouterr().err
    assert "Could not read step 15" in notes and "delete" not in notes
    assert snapshot(run) == before and not out.exists()


def test_an_unreadable_record_changes_nothing(run, text_file):
    before, real = snapshot(run), Path.open

    def opened(path, *arguments, **options):
        if path.name == "15.json":
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    with mock.patch.object(Path, "open", opened):
        assert train(run, text_file) == 1
    assert snapshot(run) == before


def test_checkpoints_on_a_disk_that_is_not_mounted_are_not_taken_for_none(run, text_file):
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").symlink_to(run.parent / "unmounted")
    before = snapshot(run)
    assert train(run, text_file) == 1
    assert snapshot(run) == before


def swap_blocks(run, step):
    """Two stretches of 4 KiB of one array change places."""
    head = saved_state(run, step)["params"]["head"].tobytes()
    swapped = head[4096:8192] + head[:4096]
    for path, content in snapshot(run / "checkpoints" / str(step)).items():
        path.write_bytes(content.replace(head[:8192], swapped))


def test_swapped_blocks_are_damage_and_loading_takes_no_older_step(run, text_file, capsys):
    swap_blocks(run, 15)
    with pytest.raises(quillax.InputError, match=r"step 15 .* is damaged.*\n.*--rewind 10"):
        quillax.load(run)
    assert train(run, text_file, "--stop-after=12", "--train.keep=2") == 0
    assert "damaged checkpoint of step 15: params.head" in capsys.readouterr().err
    assert saved_steps(run) == [10, 12]


def test_a_finished_run_whose_last_checkpoint_is_gone_does_not_load_an_older_one(run, text_file):
    assert train(run, text_file) == 0
    (run / "checkpoints" / "20.json").unlink()
    with pytest.raises(quillax.InputError, match="finished at step 20"):
        quillax.load(run)
    assert train(run, text_file, "--rewind=15") == 0
    assert saved_steps(run) == [10, 15, 20]


def test_a_rewind_to_a_damaged_step_keeps_the_later_ones(run, text_file):
    shutil.rmtree(run / "checkpoints" / "5")
    before = snapshot(run)
    assert train(run, text_file, "--rewind=5") == 2
    assert snapshot(run) == before


def overwrite(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + b"xxxx" + content[len(content) // 2 + 4 :])


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 20), overwrite])
@pytest.mark.parametrize("name", ["15/_METADATA", "15/manifest.ocdbt", "15.json"])
def test_damage_to_what_describes_the_arrays_is_passed_over(run, stopped, text_file, name, harm):
    harm(run / "checkpoints" / name)
    assert train(run, text_file, "--stop-after=15") == 0
    assert sorted(os.listdir(run / "checkpoints")) == sorted(os.listdir(stopped / "checkpoints"))
    assert_same_run(run, stopped)


def test_version_1_is_still_verified(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    with failing_reads(PermissionError(), 6), pytest.raises(quillax.QuillaxError) as failure:
        quillax.load(run)
    assert failure.value.exit_status == 1
    largest = max(run.glob("checkpoints/6/ocdbt.process_0/d/*"), key=os.path.getsize)
    largest.write_bytes(bytes(largest.stat().st_size))
    with pytest.raises(quillax.InputError, match="damaged"):
        quillax.load(run)
    largest.unlink()
    with pytest.raises(quillax.InputError, match="damaged"):
        quillax.load(run)


def documented_checksum(array):
    """docs/formats.md, in Python's integers."""

    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    halves = []
    for seed in 0x9E3779B9, 0x7F4A7C15:
        total = 0
        for index, bits in np.ndenumerate(array.view(f"u{array.itemsize}")):
            key = seed
            for place in index:
                key = mix((key + place * seed) % 2**32)
            total += mix(int(bits) ^ key)
        halves.append(f"{total % 2**32:08x}")
    return "".join(halves)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_checksum_is_as_documented_on_any_mesh(dtype, monkeypatch):
    monkeypatch.setattr(checksums, "MOST_BYTES_FOR_NUMPY", 0)
    array = (50 * np.random.default_rng(0).normal(size=(8, 8, 16))).astype(dtype)
    mesh = Mesh(np.array(jax.devices()), "all")
    for axes in (), ("all",), (None, "all"), (None, None, "all"):
        placed = jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))
        assert checksums.as_text(checksums.hashes({"a": placed})) == [documented_checksum(array)]


def test_changes_that_keep_the_sum_change_the_checksum():
    array = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    two_signs = array.copy()
    two_signs[0, 0, :2] *= -1
    variants = [array, array[::-1], array.swapaxes(1, 2), np.roll(array, 1, 2), two_signs]
    assert len(set(checksums.as_text(checksums.hashes(dict(enumerate(variants)))))) == len(variants)


@pytest.mark.parametrize("is_link", [True, False])
def test_only_what_the_run_wrote_is_deleted(run, text_file, is_link):
    folder = run / "checkpoints"
    if is_link:
        folder = folder.rename(run.parent / "scratch")
        (run / "checkpoints").symlink_to(folder)
    names = "2023/a", "2024-01/a", "20/a", "7.orbax-notes/a", ".a.partial", "2.json", "99.json"
    theirs = [folder / name for name in (*names, "5/notes.txt")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text('{"year": 2023}')
    assert train(run, text_file, "--train.keep=1") == 0
    assert train(run, text_file, "--rewind=20") == 0
    assert all(path.read_text() == '{"year": 2023}' for path in theirs)
    assert os.listdir(folder / "5") == ["notes.txt"] and not (folder / "10").exists()
    assert quillax.load(run).logits([1]).shape == (1, 259)


def test_another_runs_checkpoints_are_neither_used_nor_pruned(run, tmp_path, text_file):
    other = tmp_path / "other"
    fit(other, text_file, 1, train={"seed": 1})
    shutil.rmtree(other / "checkpoints")
    (other / "checkpoints").symlink_to(run / "checkpoints")
    before = snapshot(run)
    with pytest.raises(quillax.InputError, match="saved by another run"):
        fit(other, text_file, train={"seed": 1, "keep": 1})
    assert snapshot(run) == before


def test_a_save_that_was_killed_is_cleared_by_the_next(run, text_file):
    with (
        mock.patch.object(checkpoints, "write_record", side_effect=SystemExit),
        mock.patch.object(checkpoints.Checkpoints, "wait"),
    ):
        fit(run, text_file, 17, train=SAVING)
        for _ in range(1000):
            if checkpoints.write_record.called:
                break
            time.sleep(0.01)
    assert (run / "checkpoints" / "17").exists()
    fit(run, text_file, train=SAVING | {"keep": 1})
    assert sorted(os.listdir(run / "checkpoints")) == ["20", "20.json"]


@pytest.mark.parametrize(
    ("owner", "name"), [(ocp.AsyncCheckpointer, "save"), (MemoryFileSystem, "put")]
)
def test_a_failed_save_to_a_bucket_leaves_nothing(tmp_path, text_file, monkeypatch, owner, name):
    bucket = UPath(f"memory://{tmp_path.name}")
    monkeypatch.setattr(run_folder, "as_path", lambda _: bucket)
    monkeypatch.setattr(quillax.Tokenizer, "save", lambda *_: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def fail(*_, **__):
        for note in bucket.glob("checkpoints/.*.pending"):
            (note.parent / note.name.split(".")[1] / "half").write_bytes(b"")
        raise OSError("No space left")

    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(quillax.QuillaxError, match=r"Could not save step 2 .*No space left"):
        quillax.Trainer(toy_config(text_file), "bucket").fit(2)
    assert not os.listdir(tmp_path) and not bucket.fs.find((bucket / "checkpoints").path)


def test_numpy_and_the_devices_give_the_same_checksums(monkeypatch):
    values = jax.random.normal(jax.random.key(0), (3, 5, 7))
    tree = {
        "float32": values,
        "bfloat16": values.astype("bfloat16"),
        "bool": values > 0,
        "scalar": values.argmax(),
        "empty": values[:0],
    }
    on_host = checksums.hashes(tree)
    monkeypatch.setattr(checksums, "MOST_BYTES_FOR_NUMPY", 0)
    on_devices = checksums.hashes(tree)
    assert isinstance(on_host, np.ndarray) and isinstance(on_devices, jax.Array)
    assert checksums.as_text(on_host) == checksums.as_text(on_devices)
