"""Real processes, on loopback."""

import json
import signal
import sys

import numpy as np
import pytest

from quillax import ClusterConfig, InputError
from quillax.cluster import launch_options
from quillax.train.feeder import rows_on
from tests.helpers import (
    finish,
    fit,
    losses,
    metrics,
    saved_steps,
    snapshot,
    start_hosts,
    toy_flags,
    wait_until,
)
from tests.train.test_meshes import planned

SETTINGS = {"train": {"steps": 2000, "save_every": 10}, "optimizer": {"learning_rate": 1e-3}}


@pytest.mark.slow
def test_two_hosts_match_one_through_a_kill_a_signal_and_a_change_of_size(tmp_path, text_file):
    run = tmp_path / "run"
    command = "train", run, *toy_flags(text_file, **SETTINGS), "--mesh.fsdp=2", "--json"

    first, second = start_hosts(2, *command)
    wait_until(lambda: saved_steps(run), first)
    second.kill()
    finish(second, -signal.SIGKILL)
    first.communicate(timeout=100)  # A dead peer ends the job.
    assert first.returncode != 0
    killed_at = saved_steps(run)[-1]

    first, second = start_hosts(2, *command)
    wait_until(lambda: saved_steps(run)[-1] > killed_at, first)
    second.terminate()
    (_, notes), (_, silence) = finish(first, 143), finish(second, 143)
    assert f"Resuming from step {killed_at}." in notes and "step" not in silence
    stopped_at = metrics(run)[-1]["step"]
    assert saved_steps(run)[-1] == stopped_at

    fit(run, text_file, stopped_at + 5, **SETTINGS)
    fit(tmp_path / "one", text_file, stopped_at + 5, **SETTINGS)
    np.testing.assert_allclose(losses(run), losses(tmp_path / "one"), rtol=1e-5)


@pytest.mark.slow
def test_two_hosts_finish_together_and_one_reports(tmp_path, text_file):
    (tmp_path / "held.txt").write_text("x" * 10)
    data = {"validation": tmp_path / "held.txt"}
    flags = *toy_flags(text_file, data=data), "--mesh.tensor=2", "--json"
    first, second = start_hosts(2, "train", tmp_path / "run", *flags, devices=2)
    (out, _), (nothing, _) = finish(first), finish(second)
    alone = fit(tmp_path / "one", text_file, data=data)
    assert json.loads(out)["val_loss"] == pytest.approx(alone.val_loss, 1e-4)
    assert (json.loads(out)["sample"], nothing) == (alone.sample, "")


# Programs are dispatched asynchronously, as on every accelerator. The second host runs `change`.
PRELUDE = """
import sys, jax
from quillax import cli
from quillax.model.kernels import runtime
from quillax.train import monitor
runtime.tune_process()
jax.config.update("jax_cpu_enable_async_dispatch", True)
is_second = "--process-id=1" in sys.argv
monitor.Dispatched.is_done = property(lambda _: not is_second)
if is_second:
    exec(sys.argv[1])
sys.argv = sys.argv[4:]
cli.run()
"""


def start_unequal_hosts(*arguments, change=""):
    """Of these two, the second always sees its step finish later."""
    return start_hosts(2, *arguments, through=[sys.executable, "-c", PRELUDE, change])


@pytest.mark.slow
def test_hosts_that_see_a_step_finish_at_different_times_diverge_together(tmp_path, text_file):
    flags = toy_flags(text_file, optimizer={"learning_rate": 1e4})
    for host in start_unequal_hosts("train", tmp_path, *flags):
        assert "diverged at step 11" in finish(host, 3)[1]


UNREADABLE_DATA = """
from quillax.data.batching.batches import Batches
Batches.at = lambda self, step, at=Batches.at: at(self, step) if step < 9 else open("/absent.bin")
"""
UNREADABLE_CHECKPOINT = """
import orbax.checkpoint as ocp
ocp.PyTreeCheckpointHandler.restore = lambda *_, **__: open("/absent")
"""


@pytest.mark.slow
def test_a_failure_on_one_host_stops_all_and_loses_nothing(tmp_path, text_file):
    command = "train", tmp_path, *toy_flags(text_file), "--mesh.fsdp=2", "--train.save-every=5"
    first, second = start_unequal_hosts(*command, change=UNREADABLE_DATA)
    assert "absent.bin" in finish(second, 1)[1] and "Stopped at step 8" in finish(first, 1)[1]
    assert saved_steps(tmp_path) == [5, 8]

    before = snapshot(tmp_path)
    for host in start_unequal_hosts(*command, change=UNREADABLE_CHECKPOINT):
        assert "Could not read step 8" in finish(host, 1)[1]
    assert snapshot(tmp_path) == before

    for host in start_unequal_hosts(*command):
        finish(host)
    assert [step for step, _ in losses(tmp_path)] == list(range(1, 21))


def test_each_host_reads_only_its_rows():
    _, plan = planned((2, 2, 1, 2), train={"batch_size": 16, "micro_batch_size": 2})
    first, second = (
        rows_on(host.flat, plan, 15).tolist() for host in plan.model.kernels.mesh.devices
    )
    assert (first, second) == ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14])


@pytest.mark.parametrize(
    ("tasks", "extra", "devices"),
    [
        (2, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, []),
        (8, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [1]),
        (4, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        (8, {"CUDA_VISIBLE_DEVICES": "1"}, []),
        (4, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, []),
        (8, {}, [1]),
    ],
)
def test_slurm_tasks_get_their_gpus(tasks, extra, devices):
    slurm = {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "1"}
    expected = {"cluster_detection_method": "slurm", "local_device_ids": devices}
    assert launch_options(ClusterConfig(), slurm | extra) == expected
    assert launch_options(ClusterConfig(num_processes=1), slurm | extra) is None


def test_nothing_is_probed_or_exposed_unless_asked():
    assert (
        launch_options(ClusterConfig(), {"KUBERNETES_SERVICE_HOST": "x", "SLURM_NTASKS": "4"})
        is None
    )
    options = launch_options(ClusterConfig("localhost:1234", 2, 0), {})
    assert options["coordinator_bind_address"] == "localhost:1234"
    assert options["cluster_detection_method"] == "deactivate"
    with pytest.raises(InputError, match="together"):
        ClusterConfig(coordinator="localhost:1234")
