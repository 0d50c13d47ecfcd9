"""Real processes, on loopback."""

import json
import signal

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
