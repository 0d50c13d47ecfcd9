import dataclasses
import json
import math
import shutil
import signal

import jax
import numpy as np
import pytest

import quillax
from tests.helpers import (
    GPT2,
    assert_same_run,
    finish,
    fit,
    losses,
    metrics,
    prose,
    saved_state,
    saved_steps,
    snapshot,
    start,
    toy_config,
    toy_flags,
    wait_until,
)


def test_training_learns_and_reports(trained_run):
    folder, result = trained_run
    rows = metrics(folder)
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert rows[0]["loss"] == pytest.approx(math.log(259))
    assert rows[-1]["val_loss"] == result.val_loss < 1.2
    assert (result.step, result.tokens) == (60, 60 * 8 * 32)
    assert result.sample


@pytest.mark.parametrize(
    "sections",
    [
        {"model": GPT2, "optimizer": {"name": "adamw", "schedule": "cosine"}},
        {"model": {"kv_heads": 1}, "train": {"precision": "bfloat16"}},
    ],
    ids=["gpt2 with adamw", "bfloat16"],
)
def test_other_recipes_learn(tmp_path, text_file, sections):
    assert fit(tmp_path, text_file, **sections).val_loss < 3.6


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_bits(tmp_path, text_file):
    flags = toy_flags(text_file, model={"dropout": 0.1}, train={"steps": 400, "save_every": 70})
    finish(start("train", tmp_path / "alone", *flags))

    run = tmp_path / "killed"
    process = start("train", run, *flags)
    wait_until(lambda: saved_steps(run), process)
    process.kill()
    finish(process, -signal.SIGKILL)
    newest = saved_steps(run)[-1]
    out, err = finish(start("train", run, *flags, "--json"))

    assert newest < 400
    assert f"Resuming from step {newest}." in err
    assert json.loads(out)["step"] == 400
    assert_same_run(run, tmp_path / "alone")


def test_resuming_around_the_end_of_an_epoch(tmp_path):
    data = tmp_path / "five-batches.txt"
    data.write_bytes(prose(2000).encode("ascii", "ignore")[: 5 * 8 * 32 - 1])
    sections = {
        "model": {"dropout": 0.1},
        "train": {"micro_batch_size": 4},
        "data": {"validation": 0},
    }
    fit(tmp_path / "alone", data, **sections)
    for stop in 4, 5, 6, 12, None:
        assert fit(tmp_path / "stopped", data, stop, **sections).step == (stop or 20)
    assert_same_run(tmp_path / "stopped", tmp_path / "alone")


@pytest.mark.slow
def test_a_run_moves_between_meshes(tmp_path, text_file):
    fit(tmp_path / "one", text_file)
    run = tmp_path / "moved"
    fit(run, text_file, 5, mesh={"data": 2, "fsdp": 2})
    on_one_device = quillax.load(run, "float32").params["head"]
    np.testing.assert_array_equal(on_one_device, saved_state(run)["params"]["head"])
    fit(run, text_file, 10, mesh={"data": 3})  # 3 does not divide the batch.
    fit(run, text_file, train={"micro_batch_size": 2})
    np.testing.assert_allclose(losses(run), losses(tmp_path / "one"), rtol=1e-5)


def test_a_finished_run_gives_the_same_result(tmp_path, trained_run, text_file):
    moved = shutil.copytree(trained_run[0], tmp_path / "moved")
    renamed = shutil.copy(text_file, tmp_path / "renamed.txt")
    before = snapshot(moved)
    assert fit(moved, renamed, train={"steps": 60, "log_every": 7}) == trained_run[1]
    assert snapshot(moved) == before


def test_a_changed_run_is_refused(tmp_path, trained_run, text_file):
    folder, before = trained_run[0], snapshot(trained_run[0])
    with pytest.raises(
        quillax.InputError, match=r"model.width was 32, now 64.*steps was 60, now 20"
    ):
        fit(folder, text_file, model={"width": 64})
    other = tmp_path / "other.txt"
    other.write_bytes(text_file.read_bytes().replace(b"cat", b"act", 1))
    with pytest.raises(quillax.InputError, match="other data"):
        fit(folder, other, train={"steps": 60})
    assert snapshot(folder) == before


def test_runs_that_differ_in_rate_length_and_seed_share_a_program(tmp_path, text_file):
    hits = []
    fit(tmp_path / "first", text_file, train={"steps": 3})
    jax.clear_caches()  # As in a new process.
    jax.monitoring.register_event_listener(listener := lambda event, **_: hits.append(event))
    try:
        other = {"train": {"steps": 5, "seed": 9}, "optimizer": {"learning_rate": 0.003}}
        fit(tmp_path / "second", text_file, **other)
    finally:
        jax.monitoring.unregister_event_listener(listener)
    assert hits.count("/jax/compilation_cache/cache_hits") >= 3
    assert "/jax/compilation_cache/cache_misses" not in hits
    assert losses(tmp_path / "first")[1] != losses(tmp_path / "second")[1]


@pytest.mark.parametrize(
    ("budget", "steps"), [({"tokens": 513}, 3), ({"epochs": 0.05}, 5), ({"flops": 1e8}, 3)]
)
def test_budgets(tmp_path, text_file, budget, steps):
    assert fit(tmp_path, text_file, train=budget).step == steps


def test_a_config_made_of_dataclasses_trains(tmp_path, text_file):
    toy = toy_config(text_file)
    config = dataclasses.replace(toy, data=quillax.DataConfig(paths=[text_file]))
    assert quillax.Trainer(config, tmp_path).fit(stop_after=2).step == 2
