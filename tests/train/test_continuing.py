"""What carries over from a parent, and what a run's record may not make Quillax read."""

import itertools
import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest

import quillax
from quillax.cli import main
from quillax.inspection.data import batch_of
from tests.helpers import assert_trees_close, fit, metrics, prose, saved_state, toy_flags


def train(*flags):
    return main(["train", *map(str, flags)])


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Text in which any ten characters say where they are, and a run that has read a tenth."""
    folder = tmp_path_factory.mktemp("counting")
    (folder / "text.txt").write_text("".join(f"{n:04x} " for n in range(10_000)))
    fit(folder / "run", folder / "text.txt", data={"validation": 0})
    return folder / "run", (folder / "text.txt").read_text()


def places_read(run, text, steps):
    rows = (row.text[:-1] for step in steps for row in batch_of(run, step))
    return {n for row in rows if (at := text.find(row)) >= 0 for n in range(at, at + len(row))}


@pytest.mark.parametrize(
    "change",
    ["--train.batch-size=4", "--train.seed=5", "--model.context=128", "--model.context=24"],
)
def test_unread_data_comes_first(tmp_path, counting, change):
    parent, text = counting
    assert train(tmp_path / "child", "--from", parent, change, "--train.steps=10") == 0
    flags = "--from", tmp_path / "child", "--model.context=32", "--train.seed=0"
    assert train(tmp_path / "grandchild", *flags, "--train.steps=10") == 0
    read = [
        places_read(parent, text, range(1, 21)),
        places_read(tmp_path / "child", text, range(1, 11)),
        places_read(tmp_path / "grandchild", text, range(1, 11)),
    ]
    assert min(map(len, read)) > 1000
    assert not any(one & other for one, other in itertools.combinations(read, 2))


@pytest.mark.parametrize("block", [16, 2**18])
def test_a_first_epoch_reads_each_window_once_and_the_least_read_first(block):
    from quillax.data.batching import unread
    from quillax.data.batching.position import EarlierOrder

    tokens, readings = 5003, []
    times_read = np.zeros(tokens, int)
    with mock.patch.object(unread, "BLOCK", block):
        for length, seed, count in (7, 0, 150), (30, 0, 40), (4, 1, 333), (11, 1, 0):
            epoch = unread.FirstEpoch("ab", tokens, length, seed, list(readings))
            order = epoch.windows(np.arange(epoch.size))
            assert sorted(order) == list(range(-(-tokens // length)))
            places = (order[:, None] * length + np.arange(length)) % tokens
            seen = times_read[places].sum(axis=1)
            assert all(
                (np.diff(seen[n : n + block]) >= 0).all() for n in range(0, len(seen), block)
            )
            times_read += np.isin(np.arange(tokens) // length, order[:count])
            readings.append(EarlierOrder(count, length, seed))


@pytest.fixture(scope="module")
def trunk(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("trunk")
    fit(folder, text_file, optimizer={"warmup": 0.1}, train={"steps": 100, "keep_every": 5})
    return folder


def rates(run):
    return {row["step"]: row["learning_rate"] for row in metrics(run)}


@pytest.mark.parametrize(
    ("step", "flags"),
    [
        (40, "--train.steps=4000"),
        (40, "--train.steps=50 --optimizer.decay=1"),
        (40, "--train.steps=60 --optimizer.schedule=cosine"),
        (5, "--train.steps=4000"),
        (5, "--train.steps=50 --optimizer.warmup=0"),
        (80, "--train.steps=4000 --optimizer.warmup=0"),
        (100, "--train.steps=200"),
    ],
)
def test_the_rate_is_continuous_at_a_branch(tmp_path, trunk, step, flags):
    flags = "--from", trunk, f"--from-step={step}", *flags.split()
    for stop in step + 2, step + 10:  # It must also survive a resume.
        assert train(tmp_path, *flags, f"--stop-after={stop}") == 0
    own = [rates(trunk)[step], *rates(tmp_path).values()]
    assert np.abs(np.diff(own)).max() <= 0.101 * max(rates(trunk).values())
    if "--train.steps=4000" in flags:
        assert min(np.diff(own)) >= 0


def test_a_branch_of_a_finished_run_returns_to_its_schedule():
    from quillax.train.schedule import branch_ramp, learning_rate

    config = quillax.OptimizerConfig()
    ramp = branch_ramp(1000, config, 4000, config, 1000, None)
    for step in range(1100, 4001, 50):
        assert learning_rate(config, step, 4000, ramp) == pytest.approx(
            learning_rate(config, step, 4000)
        )
    assert branch_ramp(1050, config, 4000, config, 4000, ramp) == ramp


def test_the_step_takes_the_rate_that_is_logged(tmp_path, trunk):
    flags = "--from", trunk, "--from-step=35"
    assert train(tmp_path / "long", *flags, "--train.steps=4000", "--stop-after=40") == 0
    assert_trees_close(saved_state(tmp_path / "long"), saved_state(trunk, 40), 0)
    flags = *flags, "--train.steps=4000", "--optimizer.learning-rate=0.001", "--stop-after=36"
    assert train(tmp_path / "lower", *flags) == 0
    assert rates(tmp_path / "lower") == {36: pytest.approx(0.001)}


@pytest.fixture(scope="module")
def opened():
    """Every path that Python has opened or listed."""
    paths = []
    events = "open", "os.listdir", "os.scandir"
    with mock.patch.dict(state := {}, listening=True):
        sys.addaudithook(
            lambda event, values: state and event in events and paths.append(str(values[0]))
        )
        yield paths


def received(source, folder, change):
    shutil.copytree(source, folder)
    record = json.loads((folder / "quillax-run.json").read_bytes())
    change(record)
    (folder / "quillax-run.json").write_text(json.dumps(record))
    return folder


def untrained(folder):
    shutil.rmtree(folder / "checkpoints")
    (folder / "result.json").unlink()
    return folder


@pytest.fixture(scope="module")
def child(tmp_path_factory, trunk):
    folder = tmp_path_factory.mktemp("child")
    assert train(folder, "--from", trunk, "--train.steps=20", "--optimizer.warmup=0.01") == 0
    return folder


def test_a_record_cannot_choose_a_parent(tmp_path, trunk, child, text_file, opened, capsys):
    private = tmp_path / "private"
    fit(private, text_file, 1, train={"seed": 7})
    change = lambda record: record["history"]["origin"].update(run=str(private), step=1)  # noqa: E731
    run = untrained(received(child, tmp_path / "run", change))
    opened.clear()
    assert train(run, *toy_flags(text_file), "--mesh.data=1") == 2
    assert "Give --from again" in capsys.readouterr().err
    assert train(run, "--from", trunk, "--data", text_file) == 0
    assert not [path for path in opened if str(private) in path]
    assert_trees_close(saved_state(run), saved_state(child), 0)


def test_a_record_cannot_choose_embeddings(tmp_path, trunk, trained_run, text_file, capsys):
    change = lambda record: record["settings"]["train"].update(embeddings_from=str(trunk))  # noqa: E731
    run = untrained(received(trained_run[0], tmp_path / "run", change))
    assert train(run, *toy_flags(text_file, train={"steps": 60}), "--mesh.data=1") == 2
    assert "Give --train.embeddings-from again" in capsys.readouterr().err


@pytest.mark.parametrize("verb", ["train", "finetune"])
@pytest.mark.parametrize("key", ["paths", "validation"])
def test_a_record_cannot_choose_data(tmp_path, trunk, child, text_file, opened, capsys, key, verb):
    (private := tmp_path / "private.txt").write_text(prose(3000, seed=3), "utf-8")
    location = [str(private)] if key == "paths" else str(private)
    run = received(child, tmp_path / "run", lambda r: r["settings"]["data"].update({key: location}))
    typed = ["--data", str(text_file)] if key == "validation" else []
    opened.clear()
    for parent in trunk, run, tmp_path / "nowhere":
        assert main([verb, str(run), "--from", str(parent), *typed]) == 2
        assert "only data that you name is read" in capsys.readouterr().err
    assert str(private) not in opened
