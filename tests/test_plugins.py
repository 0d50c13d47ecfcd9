import sys

import numpy as np
import pytest

import quillax
from tests.helpers import assert_same_run, fit, losses, saved_state

BLOCK, LION = "examples.plugins:ParallelBlock", "examples.plugins:lion"
SETTINGS = {"model": {"block": BLOCK}, "optimizer": {"name": LION}, "train": {"steps": 12}}


@pytest.fixture(scope="module")
def run(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("plugins") / "run"
    fit(folder, text_file, **SETTINGS)
    return folder


@pytest.mark.slow
def test_plugins_train_resume_shard_and_generate(run, text_file, tmp_path):
    assert losses(run)[-1][1] < losses(run)[0][1] - 0.3
    state = saved_state(run)
    assert set(state["params"]["blocks"]) == {"attention", "gain", "mlp", "norm"}
    assert set(state["optimizer"][0]) == {"count", "mu"}

    fit(tmp_path / "halves", text_file, 5, **SETTINGS)
    fit(tmp_path / "halves", text_file, **SETTINGS)
    assert_same_run(tmp_path / "halves", run)
    fit(tmp_path / "split", text_file, 4, **SETTINGS, mesh={"fsdp": 2, "tensor": 2})
    np.testing.assert_allclose(losses(tmp_path / "split"), losses(run)[:4], rtol=1e-4)

    model = quillax.load(run, "float32", allow_plugin=BLOCK)
    (made,) = model.generate([[116, 104]], temperature=0, max_tokens=9)
    assert model.logits([116, 104, *made.token_ids])[1:-1].argmax(axis=1).tolist() == made.token_ids


def test_a_run_cannot_cause_an_import_by_itself(run, text_file, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "examples.plugins", raising=False)
    for attempt in [
        lambda: quillax.load(run),
        lambda: quillax.load(run, allow_plugin="other:Block"),
        lambda: quillax.export(run, tmp_path / "out"),
        lambda: quillax.inherited(run, tmp_path / "child"),
        lambda: quillax.inherited(run, tmp_path / "child", allow_plugin=BLOCK),
        lambda: quillax.finetuning(run, tmp_path / "child"),
        lambda: fit(tmp_path / "child", text_file, train={"embeddings_from": run}),
        lambda: fit(run, text_file, train={"steps": 12}),
    ]:
        with pytest.raises(quillax.InputError, match=r"examples\.plugins"):
            attempt()
    assert quillax.compare(run)[0]["n"] == 1
    assert "examples.plugins" not in sys.modules
    assert quillax.inherited(run, tmp_path / "child", SETTINGS).model.block == BLOCK


def test_a_missing_plugin_is_refused_before_anything_is_written(text_file, tmp_path):
    for settings in {"model": {"block": "nowhere:Block"}}, {"optimizer": {"name": "json:nothing"}}:
        with pytest.raises(quillax.InputError, match="Cannot import the plug-in"):
            fit(tmp_path / "run", text_file, **settings)
    assert not (tmp_path / "run").exists()
