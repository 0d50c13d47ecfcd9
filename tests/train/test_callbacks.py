import csv
import os
import signal
import sys

import numpy as np
import optax
import pytest

import quillax
from quillax.train.callbacks import Snapshot
from quillax.train.metric_names import STANDARD
from tests.helpers import (
    assert_same_run,
    fit,
    metrics,
    saved_state,
    saved_steps,
    toy_config,
)

SETTINGS = {"steps": 7, "eval_every": 5, "keep_every": 3}


def weight_norm(snapshot):
    return {"weights/norm": optax.tree.norm(snapshot.params)}


def meddling(snapshot):
    snapshot.params.clear()
    return {"n": 2 * snapshot.metrics.pop("val_loss")}


def train(folder, text_file, *others, **settings):
    callbacks = [quillax.Callback(weight_norm, every=3), meddling, *others]
    config = toy_config(text_file, train=SETTINGS | settings)
    return quillax.Trainer(config, folder, callbacks=callbacks).fit()


def logged(run, name):
    return {row["step"]: row[name] for row in metrics(run) if name in row}


@pytest.fixture(scope="module")
def watched(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("callbacks") / "watched"
    train(folder, text_file)
    return folder


def test_callbacks_see_their_steps_weights_and_change_nothing(watched, text_file, tmp_path):
    saved = {step: saved_state(watched, step)["params"] for step in (3, 6, 7)}
    expected = {step: float(optax.tree.norm(params)) for step, params in saved.items()}
    assert logged(watched, "weights/norm") == pytest.approx(expected)
    assert logged(watched, "n") == {step: 2 * x for step, x in logged(watched, "val_loss").items()}
    fit(tmp_path, text_file, train=SETTINGS)
    assert_same_run(watched, tmp_path)
    assert metrics(tmp_path)[-1].keys() <= STANDARD


def test_their_metrics_reach_compare_and_report(watched, text_file, tmp_path):
    train(other := tmp_path / "other", text_file, seed=1, log_every=100)
    assert list(logged(other, "loss")) == [3, 5, 6, 7]
    (row,) = quillax.compare([watched, other])
    norms = [logged(run, "weights/norm")[7] for run in (watched, other)]
    assert row["weights/norm"] == pytest.approx(np.mean(norms))
    assert (row["n"], row["metrics[n]"]) == pytest.approx((2, 2 * row["val_loss"]))

    quillax.write_report([watched], tmp_path / "page.html", tmp_path / "figures", "svg")
    assert 'alt="weights/norm"' in (tmp_path / "page.html").read_text()
    drawn = csv.DictReader((tmp_path / "figures/metric-1.csv").read_text("utf-8-sig").splitlines())
    assert [float(each["value"]) for each in drawn] == [*logged(watched, "weights/norm").values()]


@pytest.mark.parametrize(
    ("at", "action", "raised", "stop"),
    [
        (3, lambda: 1 / 0, ZeroDivisionError, 3),
        (7, sys.exit, SystemExit, 7),
        (2, lambda: os.kill(os.getpid(), signal.SIGTERM), quillax.Stopped, 3),
    ],
    ids=["raises", "exits at the last step", "a signal comes first"],
)
def test_a_failure_loses_no_step_and_no_metric(
    watched, text_file, tmp_path, at, action, raised, stop
):
    failing = quillax.Callback(lambda snapshot: action() if snapshot.step == at else None, every=1)
    with pytest.raises(raised):
        train(tmp_path, text_file, failing, keep_every=None)
    assert saved_steps(tmp_path) == [stop]
    assert logged(tmp_path, "callbacks_pending") == {stop: 1}

    train(tmp_path, text_file)
    assert_same_run(tmp_path, watched)
    for name in "weights/norm", "n", "callbacks_pending":
        assert logged(tmp_path, name) == logged(watched, name)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (0.5, "a dict of numbers or None"),
        ({"a": "1.5"}, "one number for a"),
        ({"a": np.zeros(2)}, "one number for a"),
        ({"val_loss": 1}, "Quillax's own"),
        ({"taken": 1}, "already has that metric"),
        ({3: 1}, "printable name"),
    ],
)
def test_a_result_that_cannot_be_logged_is_refused(result, message):
    def mine(snapshot):
        return result

    with pytest.raises(quillax.InputError, match=f"callback mine.*{message}"):
        quillax.Callback(mine).metrics(Snapshot(1, 1, {"taken": 0}, None, {}, None))


def test_an_unusable_callback_is_refused_before_anything_is_written(text_file, tmp_path):
    with pytest.raises(quillax.InputError, match="must be a function"):
        train(tmp_path, text_file, "weight_norm")
    with pytest.raises(quillax.InputError, match="every cannot be 0"):
        quillax.Callback(weight_norm, every=0)
    assert not any(tmp_path.iterdir())
