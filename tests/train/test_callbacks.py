import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest

import quillax
from quillax.train.callbacks import Snapshot
from quillax.train.metric_names import STANDARD
from tests.helpers import (
    assert_same_run,
    finish,
    fit,
    free_port,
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


# A user's script, whose callback all-reduces, and then fails on one host.
SCRIPT = """
import sys, jax, optax, quillax
from tests.helpers import toy_config
folder, data, address, host, failing_host = sys.argv[1:]
def norm(snapshot):
    value = float(jax.jit(optax.tree.norm)(snapshot.params))
    return {"norm": 1 / 0 if host == failing_host else value}
config = toy_config(data, mesh={"fsdp": 2})
job = quillax.ClusterConfig(coordinator=address, num_processes=2, process_id=int(host))
quillax.Trainer(config, folder, cluster=job, callbacks=[quillax.Callback(norm, every=3)]).fit(4)
"""


@pytest.mark.slow
def test_a_failure_on_one_host_stops_both_and_both_call_again(text_file, tmp_path):
    def start_hosts(failing_host):
        command = sys.executable, "-c", SCRIPT, tmp_path, text_file, f"127.0.0.1:{free_port()}"
        environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=1"}
        return [
            subprocess.Popen(
                [*command, host, failing_host],
                cwd=Path(__file__).parents[2],
                env=environment,
                stderr=subprocess.PIPE,
                text=True,
            )
            for host in "01"
        ]

    first, second = start_hosts(failing_host="1")
    assert "ZeroDivisionError" in finish(second, 1)[1]
    assert "Another process of this job failed" in finish(first, 1)[1]
    assert saved_steps(tmp_path) == [3]
    for host in start_hosts(failing_host="none"):
        finish(host)
    assert list(logged(tmp_path, "norm")) == [3, 4]
    expected = optax.tree.norm(saved_state(tmp_path, 3)["params"])
    assert logged(tmp_path, "norm")[3] == pytest.approx(float(expected))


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
