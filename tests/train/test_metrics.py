import dataclasses
import struct
from unittest import mock

import pytest
from tensorboardX.proto.event_pb2 import Event

from quillax.model.kernels.hardware import Device
from tests.helpers import finish, fit, losses, metrics, start, toy_flags


def tensorboard_losses(folder):
    content, found = next(folder.iterdir()).read_bytes(), []
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        found += [
            (event.step, each.simple_value) for each in event.summary.value if each.tag == "loss"
        ]
    return found


def test_trackers_and_the_profiler(tmp_path, text_file):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
    }
    folders = {
        f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")
    }
    asked = {"tensorboard": tmp_path / "events", "wandb": "tests", "profile": tmp_path / "trace"}
    finish(
        start("train", tmp_path / "run", *toy_flags(text_file, train=asked), env=offline | folders)
    )

    assert tensorboard_losses(tmp_path / "events") == losses(tmp_path / "run")
    logged = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert str(losses(tmp_path / "run")[2][1]).encode() in logged
    assert b"train_step" in next(tmp_path.glob("trace/**/*.xplane.pb")).read_bytes()


def test_mfu_follows_its_definition(tmp_path, text_file):
    rated = dataclasses.replace(Device.current(), peak_flops=1e12)
    with mock.patch.object(Device, "current", return_value=rated):
        fit(tmp_path, text_file, 3)
    row, multiplied = metrics(tmp_path)[-1], 2 * (4 * 32 * 32 + 3 * 32 * 64) + 259 * 32
    flops = 6 * multiplied + 6 * 2 * 32 * 32
    assert row["mfu"] == pytest.approx(row["tokens_per_second"] * flops / 1e12, 1e-3)
    assert row["gradient_norm"] > 0 and row["learning_rate"] > 0 and row["data_wait_seconds"] > 0
