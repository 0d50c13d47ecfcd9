"""Signals, kills, full disks, damage and divergence."""

import gc
import os
import resource
import shutil
import signal
import time
from unittest import mock

import jax
import numpy as np
import pytest

import quillax
from quillax.cli import main
from quillax.evaluate.perplexity import Scorer
from quillax.saved import checkpoints
from quillax.train.loop import Loop
from tests.helpers import (
    assert_same_run,
    finish,
    fit,
    metrics,
    saved_state,
    saved_steps,
    start,
    toy_flags,
    wait_until,
)
from tests.soak import soak


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("undisturbed")
    fit(folder, text_file, train={"save_every": 5, "keep": 9})
    return folder


@pytest.mark.slow
def test_a_short_soak(tmp_path, text_file):
    counts = soak(tmp_path, text_file, kills=5, seed=0)
    assert counts["kills"] == 5 and counts["after new steps"] >= 3 and counts["inside a save"] >= 1


def signalling(owner, name, number, call=1):
    """Send this process a signal when a method is called for the `call`th time."""
    real = getattr(owner, name)

    def wrapper(*arguments, **options):
        if spy.call_count == call:
            os.kill(os.getpid(), number)
        return real(*arguments, **options)

    spy = mock.Mock(side_effect=wrapper)
    return mock.patch.object(owner, name, lambda *a, **k: spy(*a, **k))


@pytest.mark.parametrize(
    ("owner", "name", "number", "call", "saved"),
    [
        (Loop, "_compile", signal.SIGTERM, 1, []),
        (Loop, "_dispatch", signal.SIGINT, 7, [8]),
        (Scorer, "score", signal.SIGTERM, 1, [20]),
    ],
    ids=["compiling", "stepping", "validating"],
)
def test_a_signal_saves_and_stops(
    tmp_path, text_file, undisturbed, owner, name, number, call, saved
):
    flags = ["train", str(tmp_path), *map(str, toy_flags(text_file)), "--mesh.data=1"]
    with signalling(owner, name, number, call):
        assert main(flags) == 128 + number
    assert saved_steps(tmp_path) == saved
    assert fit(tmp_path, text_file).val_loss == metrics(undisturbed)[-1]["val_loss"]
    assert_same_run(tmp_path, undisturbed)


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=os.path.getsize)


def flip_bits(folder):
    """One bit of one weight, which Orbax itself does not notice."""
    row = saved_state(folder.parent.parent, folder.name)["params"]["embedding"][0].tobytes()
    for path in folder.rglob("*"):
        if path.is_file() and row in (content := path.read_bytes()):
            path.write_bytes(content.replace(row, bytes([row[0] ^ 1]) + row[1:]))


@pytest.mark.parametrize(
    "damage",
    [flip_bits, shutil.rmtree, lambda folder: os.truncate(largest_file(folder), 100)],
    ids=["flipped bit", "deleted", "truncated"],
)
def test_a_damaged_checkpoint_is_reported_and_passed_over(
    tmp_path, text_file, undisturbed, damage, capsys
):
    fit(tmp_path, text_file, 10, train={"save_every": 5})
    damage(tmp_path / "checkpoints" / "10")
    (tmp_path / "checkpoints" / "15.orbax-checkpoint-tmp").mkdir()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "lo')
    fit(tmp_path, text_file, train={"save_every": 5})
    notes = capsys.readouterr().err
    assert "damaged checkpoint of step 10" in notes and "Resuming from step 5." in notes
    assert "bound method" not in notes
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [
        "10",
        "10.json",
        "15",
        "15.json",
        "20",
        "20.json",
    ]
    assert_same_run(tmp_path, undisturbed)


def test_a_run_is_not_started_afresh_over_damage(tmp_path, text_file):
    fit(tmp_path, text_file, 5)
    flip_bits(tmp_path / "checkpoints" / "5")
    with pytest.raises(quillax.InputError, match="sound"):
        fit(tmp_path, text_file)


@pytest.mark.slow
def test_a_failed_save_is_fatal_and_loses_nothing(tmp_path, text_file):
    flags = "train", tmp_path, *toy_flags(text_file), "--train.keep=1"
    finish(start(*flags, "--stop-after=5"))
    before = saved_state(tmp_path)
    process = start(*flags)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (7000, 7000))
    _, err = finish(process, 1)
    assert f"Could not save step 20 in {tmp_path}" in err and "File too large" in err
    assert "The newest good step is 5." in err and "Traceback" not in err
    jax.tree.map(np.testing.assert_array_equal, saved_state(tmp_path), before)
    assert "Resuming from step 5." in finish(start(*flags))[1]


@pytest.mark.slow
def test_a_compiled_program_that_was_cut_short_is_replaced(tmp_path, trained_run):
    def embed():
        command = "embed", trained_run[0], "--text=a"
        return finish(start(*command, env={"QUILLAX_CACHE": str(tmp_path)}))

    expected = embed()
    entry = max(tmp_path.glob("compiled/*-cache"), key=os.path.getsize)
    os.truncate(entry, 100)
    entry.with_name(entry.name.replace("-cache", "-atime")).unlink()
    assert embed() == expected and entry.stat().st_size > 100


def test_a_failure_in_the_background_stops_the_run(tmp_path, text_file):
    full = mock.patch.object(checkpoints, "write_record", side_effect=OSError("No space left"))
    with full, pytest.raises(quillax.QuillaxError, match=r"save step 2 .*No space left"):
        fit(tmp_path, text_file, train={"save_every": 2})
    assert len(metrics(tmp_path)) <= 4


def test_two_jobs_cannot_write_one_run(tmp_path, text_file):
    flags = toy_flags(text_file, train={"steps": 10**6})
    first = start("train", tmp_path, *flags)
    try:
        wait_until((tmp_path / "metrics.jsonl").exists, first)
        with pytest.raises(quillax.InputError, match="Another job is training"):
            fit(tmp_path, text_file, train={"steps": 10**6})
    finally:
        first.terminate()
    finish(first, 143)


@pytest.mark.parametrize("rate", [1e4, 1e30])
def test_divergence_exits_3_and_leaves_a_finite_checkpoint(tmp_path, text_file, capsys, rate):
    flags = toy_flags(text_file, optimizer={"learning_rate": rate}, train={"save_every": 1})
    assert main(["train", str(tmp_path), *map(str, flags), "--mesh.data=1"]) == 3
    assert "diverged at step 11" in capsys.readouterr().err
    assert saved_steps(tmp_path) == [1]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(saved_state(tmp_path)))


def test_a_bad_last_step_is_divergence(tmp_path, text_file):
    with pytest.raises(quillax.DivergedError, match="step 3"):
        fit(tmp_path, text_file, optimizer={"learning_rate": 1e4}, train={"steps": 3})


def test_running_out_of_memory_says_what_to_change(tmp_path, text_file):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")
    advice = r"batch size 8, gradient accumulation.*activation checkpointing.*\n.*micro-batch-size"
    with (
        mock.patch.object(Loop, "_dispatch", side_effect=error),
        pytest.raises(quillax.QuillaxError, match=advice),
    ):
        fit(tmp_path, text_file)


def test_resuming_takes_no_more_memory(tmp_path, text_file):
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    def measure(*_):
        used.append(live_bytes() - before)
        return 0

    used = []
    with mock.patch.object(Loop, "_run_validation", measure):
        for stop in 1, 2:
            before = live_bytes()
            fit(tmp_path, text_file, stop)
    assert used[0] > 10**5 and used[1] == pytest.approx(used[0], rel=0.05)


def test_saving_by_the_clock_and_keeping_by_policy(tmp_path, text_file):
    with mock.patch("quillax.train.loop.time", wraps=time) as clock:
        clock.monotonic.side_effect = lambda: (
            60 * clock.perf_counter.call_count / 2
        )  # A minute a step.
        fit(tmp_path / "clock", text_file, train={"save_minutes": 6.5, "keep": 9})
    assert saved_steps(tmp_path / "clock") == [8, 16, 20]
    fit(tmp_path / "kept", text_file, train={"save_every": 2, "keep": 2, "keep_every": 7})
    assert saved_steps(tmp_path / "kept") == [7, 14, 18, 20]


def test_an_old_checkpoint_that_is_already_gone_fails_no_save(tmp_path, text_file, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    remove = LocalFileSystem.rm

    def too_late(self, path, **options):
        remove(self, path, **options)
        if options.get("recursive"):
            raise FileNotFoundError(path)

    monkeypatch.setattr(LocalFileSystem, "rm", too_late)
    fit(tmp_path, text_file, train={"save_every": 10, "keep": 1})
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["20", "20.json"]
