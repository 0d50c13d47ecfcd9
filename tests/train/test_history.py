"""Branching, starting from weights, rewinding and skipping."""

import json
import shutil

import jax
import numpy as np
import pytest

import quillax
from quillax.cli import main
from quillax.inspection.data import batch_of
from tests.helpers import (
    assert_trees_close,
    fit,
    free_port,
    losses,
    metrics,
    prose,
    saved_state,
    saved_steps,
    toy_config,
)

FLAT = {"warmup": 0, "decay": 0}


@pytest.fixture(scope="module")
def trunk(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("trunk")
    fit(folder, text_file, optimizer=FLAT, train={"keep_every": 5})
    return folder


def train(*flags):
    return main(["train", *map(str, flags)])


def test_a_cooldown_branch_equals_a_run_with_that_schedule(tmp_path, text_file, trunk):
    parent = shutil.copytree(trunk, tmp_path / "parent")
    flags = "--from", parent, "--from-step=10", "--train.steps=16", "--optimizer.decay=0.375"
    assert train(tmp_path / "branch", *flags, "--stop-after=12") == 0
    shutil.rmtree(parent)
    assert train(tmp_path / "branch", *flags) == 0

    fit(tmp_path / "whole", text_file, optimizer=FLAT | {"decay": 0.375}, train={"steps": 16})
    assert losses(tmp_path / "branch") == losses(tmp_path / "whole")[10:]
    assert_trees_close(saved_state(tmp_path / "branch"), saved_state(tmp_path / "whole"), 0)


def test_a_branch_with_another_mixture_reads_on_where_each_source_was(tmp_path, text_file, trunk):
    (tmp_path / "new.txt").write_text(prose(5000, seed=1), "utf-8")
    mixture = "--data", tmp_path / "new.txt", text_file, "--data.weights", 1, 1
    assert train(tmp_path / "branch", "--from", trunk, "--from-step=10", *mixture) == 0
    rows = [row for step in (11, 12) for row in batch_of(tmp_path / "branch", step)]
    assert [row for row in rows if row.source == str(text_file)] == batch_of(trunk, 11)


def test_weights_alone_start_a_new_run(tmp_path, trunk):
    flags = "--model.context=48", "--optimizer.name=adamw", "--optimizer.learning-rate=1e-9"
    assert train(tmp_path, "--from", trunk, *flags, "--train.steps=2") == 0
    assert [step for step, _ in losses(tmp_path)] == [1, 2]
    assert_trees_close(saved_state(tmp_path)["params"], saved_state(trunk)["params"], 1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--from-step=7", "has no step 7. It keeps 5, 10, 15, 20"),
        ("--from-step=20", "counts the 20 before the branch"),
        ("--from-step=5 --optimizer.name=adamw", "optimizer.name was muon, now adamw"),
        ("--model.width=64", "model.width was 32, now 64"),
        ("--from-step=5 --train.skip-batches=3", "which are done"),
    ],
)
def test_a_start_that_cannot_work_is_refused(tmp_path, trunk, capsys, flags, message):
    assert train(tmp_path / "new", "--from", trunk, *flags.split()) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "new").exists()


def test_rewinding_and_skipping(tmp_path, text_file, trunk):
    run = shutil.copytree(trunk, tmp_path / "run")
    config = toy_config(text_file, optimizer=FLAT, train={"skip_batches": ["12-14", "17"]})
    with pytest.raises(quillax.InputError, match="Add --rewind"):
        quillax.Trainer(config, run).fit()
    quillax.Trainer(config, run).fit(15, rewind=10)
    assert saved_steps(run) == [5, 10, 15]

    # The same command again, as after a preemption, must not go back again.
    written = (run / "checkpoints" / "15.json").stat().st_mtime_ns
    quillax.Trainer(config, run).fit(rewind=10)
    assert (run / "checkpoints" / "15.json").stat().st_mtime_ns == written
    assert [batch_of(run, n) for n in (11, 12, 13, 14)] == [
        batch_of(trunk, n) for n in (11, 15, 16, 18)
    ]
    same = [ours == theirs for ours, theirs in zip(losses(run), losses(trunk), strict=True)]
    assert same == [True] * 11 + [False] * 9


def test_counters_pass_two_to_the_31(tmp_path, text_file):
    fit(tmp_path, text_file, 1, train={"steps": 2**32 + 2})
    record = tmp_path / "checkpoints" / "1.json"
    (tmp_path / "checkpoints" / "1").rename(tmp_path / "checkpoints" / str(2**32))
    moved = json.loads(record.read_text()) | {"folder": str(2**32)}
    record.rename(record.with_stem(str(2**32))).write_text(json.dumps(moved))
    result = fit(tmp_path, text_file, train={"steps": 2**32 + 2})
    assert result.tokens == metrics(tmp_path)[-1]["tokens"] == (2**32 + 2) * 256
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(saved_state(tmp_path)))


def test_a_parent_does_not_decide_where_metrics_go(tmp_path, trained_run):
    parent = shutil.copytree(trained_run[0], tmp_path / "parent")
    record = json.loads((parent / "quillax-run.json").read_bytes())
    record["settings"]["train"] |= {"wandb": "theirs", "tensorboard": "/a", "profile": "/b"}
    (parent / "quillax-run.json").write_text(json.dumps(record))
    train = quillax.inherited(parent, tmp_path / "new").train
    assert (train.wandb, train.tensorboard, train.profile) == (None, None, None)


@pytest.mark.parametrize("key", ["paths", "validation"])
@pytest.mark.parametrize("place", ["disk", "web"])
def test_a_parent_cannot_choose_new_data(key, place, tmp_path, trained_run, text_file):
    (private := tmp_path / "private.txt").write_text("not for training. " * 200)
    location = str(private) if place == "disk" else f"http://127.0.0.1:{free_port()}/a.txt"
    parent = shutil.copytree(trained_run[0], tmp_path / "parent")
    record = json.loads((parent / "quillax-run.json").read_bytes())
    record["settings"]["data"][key] = [location] if key == "paths" else location
    (parent / "quillax-run.json").write_text(json.dumps(record))

    cause = "other data" if place == "disk" else "only addresses that you give"
    typed = {"paths": text_file} if key == "validation" else {}
    with pytest.raises(quillax.InputError, match=cause):
        quillax.inherited(parent, tmp_path / "new", {"data": typed})
    with pytest.raises(quillax.InputError, match=cause):
        batch_of(parent, 1, **typed)

    own = {"paths": text_file, "validation": None}
    assert quillax.inherited(parent, tmp_path / "new", {"data": own}).data.paths == (
        str(text_file),
    )
    assert batch_of(parent, 1, **own) == batch_of(trained_run[0], 1)
