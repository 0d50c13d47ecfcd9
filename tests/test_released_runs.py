"""Runs that release 0.1 stopped part way must open, predict and resume as they did there.

Between them they cover each architecture, position scheme, `speedrun` switch and optimizer, LoRA,
and the example plug-ins. Noise was added to their initial weights, so that every weight matters.
Never make them again, and never edit released_plugins.py: it is that release's
examples/plugins.py, and stands for users' code.
"""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import quillax

STORED = Path(__file__).parent / "stored" / "released-runs"
NAMES = sorted(path.parent.name for path in STORED.glob("*/settings.toml"))
BLOCK = "released_plugins:ParallelBlock"
STOPPED_AT = 8

pytestmark = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def expected(name, tmp_path, monkeypatch):
    """What the release computed. The test runs in a copy of the stored folder."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    monkeypatch.syspath_prepend(Path.cwd())
    return json.loads(Path(name, "expected.json").read_bytes())


def logged(run, key):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


def test_it_gives_the_released_logits(name, expected):
    model = quillax.load(Path(name, "run"), "float32", allow_plugin=BLOCK)
    logits = model.logits(expected["ids"], expected["source"])
    np.testing.assert_allclose(logits, np.load(Path(name, "logits.npy")), atol=1e-4)


@pytest.mark.slow
def test_it_resumes_on_the_released_curve(name, expected):
    run = Path(name, "run")
    config = quillax.Config().updated(tomllib.loads(Path(name, "settings.toml").read_text()))
    before = (run / "metrics.jsonl").read_text()
    assert len(logged(run, "loss")) == STOPPED_AT

    quillax.Trainer(config, run).fit(stop_after=len(expected["losses"]))

    # The rows hold timings, so a run that had started again would not repeat them.
    assert (run / "metrics.jsonl").read_text().startswith(before)
    np.testing.assert_allclose(logged(run, "loss"), expected["losses"], atol=2e-4)
    np.testing.assert_allclose(logged(run, "gradient_norm"), expected["gradient_norms"], rtol=2e-3)
