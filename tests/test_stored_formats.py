"""What a release wrote must keep opening. Never make stored/version-1 again: add a version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import quillax
from quillax.cli import main
from tests.helpers import losses, snapshot

STORED = Path(__file__).parent / "stored" / "version-1"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())
RESUME = ["train", "run", "--config=settings.toml"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    return Path.cwd()


def test_the_run_loads_and_resumes_on_its_prepared_data(folder):
    model = quillax.load("run", "float32")
    assert model.tokenizer.encode(EXPECTED["text"]) == EXPECTED["ids"]
    np.testing.assert_allclose(model.logits(EXPECTED["ids"])[-1, :8], EXPECTED["logits"], atol=1e-4)
    assert len(losses(folder / "run")) == 6
    assert main(RESUME) == 0
    np.testing.assert_allclose(losses(folder / "run"), EXPECTED["losses"], atol=1e-3)


@pytest.mark.parametrize(
    ("record", "command"),
    [
        ("run/quillax-run.json", RESUME),
        ("run/quillax-run.json", ["generate", "run", "--prompt=a"]),
        ("run/vocabulary.json", ["generate", "run", "--prompt=a"]),
        ("run/checkpoints/6.json", RESUME),
        ("data/manifest.json", RESUME),
        ("begun/quillax-data.json", ["prepare", "begun", "--data=expected.json"]),
        ("begun/quillax-sweep.json", ["sweep", "begun", "--data=data", "--grid=train.seed=1"]),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(folder, record, command, capsys):
    (folder / record).parent.mkdir(exist_ok=True)
    (folder / record).write_text('{"format_version": 99}')
    (folder / "run" / ".lock").touch()
    before = snapshot(folder)
    assert main(command) == 2
    assert "format version 99, from a newer Quillax" in capsys.readouterr().err
    assert snapshot(folder) == before
