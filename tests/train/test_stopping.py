"""However a run comes to an end, its sound steps are saved."""

import os
import signal
from unittest import mock

import jax
import numpy as np
import pytest

import quillax
from quillax.data.batching.batches import Batches
from quillax.evaluate.perplexity import Scorer
from quillax.train import assess, loop
from quillax.train.metrics import MetricsLog
from tests.helpers import (
    TOY,
    assert_same_run,
    assert_trees_close,
    fit,
    losses,
    saved_state,
    saved_steps,
)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("undisturbed")
    fit(folder, text_file, train={"keep_every": 7})
    return folder


def spiking(step, loss, signal_number=None):
    """That step reports this loss, as if its batch were to blame."""
    dispatch = loop.Loop._dispatch

    def spiked(*arguments):
        done = dispatch(*arguments)
        if signal_number and done.step == step - 1:
            os.kill(os.getpid(), signal_number)
        if done.step != step:
            return done
        return done._replace(metrics=done.metrics._replace(loss=jax.numpy.float32(loss)))

    return mock.patch.object(loop.Loop, "_dispatch", spiked)


@pytest.mark.parametrize("loss", [np.nan, 50.0], ids=["skipped", "spike"])
@pytest.mark.parametrize("stop", [7, 20])
def test_one_bad_step_at_the_end_loses_nothing(tmp_path, text_file, undisturbed, loss, stop):
    with spiking(stop, loss):
        assert fit(tmp_path, text_file, stop).step == stop
    assert_trees_close(saved_state(tmp_path), saved_state(undisturbed, stop), 0)
    assert (tmp_path / "result.json").exists() == (stop == 20)


def test_a_signal_or_a_kept_step_that_lands_on_a_spike_is_saved(tmp_path, text_file):
    with spiking(7, 50.0, signal.SIGTERM), pytest.raises(quillax.Stopped):
        fit(tmp_path, text_file)
    with spiking(8, 50.0):
        fit(tmp_path, text_file, 9, train={"keep_every": 8})
    assert saved_steps(tmp_path) == [7, 8, 9]


@pytest.mark.parametrize("rate", [1e4, 1e30])
def test_weights_that_caused_the_bad_step_are_not_saved(tmp_path, text_file, rate):
    with pytest.raises(quillax.DivergedError, match="step 2"):
        fit(tmp_path, text_file, 2, optimizer={"learning_rate": rate})
    assert saved_steps(tmp_path) == []


@pytest.mark.parametrize(
    "error", [quillax.InputError("a.bin has changed"), OSError("a.bin is stale"), EOFError("a.bin")]
)
def test_a_failure_to_read_data_loses_no_step(tmp_path, text_file, undisturbed, error):
    at = Batches.at

    def failing(self, step):
        if step == 9:
            raise error
        return at(self, step)

    with (
        mock.patch.object(Batches, "at", failing),
        pytest.raises(quillax.QuillaxError, match=r"a\.bin"),
    ):
        fit(tmp_path, text_file)
    assert saved_steps(tmp_path) == [8] and losses(tmp_path)[-1][0] == 8
    fit(tmp_path, text_file)
    assert_same_run(tmp_path, undisturbed)


@pytest.mark.parametrize(
    ("owner", "name", "saved"), [(Scorer, "score", 6), (MetricsLog, "write", 4)]
)
def test_a_failure_to_validate_or_log_loses_no_step(tmp_path, text_file, owner, name, saved):
    with mock.patch.object(owner, name, side_effect=OSError("gone")), pytest.raises(OSError):
        fit(tmp_path, text_file, train={"eval_every": 6, "log_every": 3})
    assert saved_steps(tmp_path) == [saved]


def test_a_run_is_finished_though_its_sample_fails(tmp_path, text_file, capsys):
    with mock.patch.object(assess, "sample", side_effect=RuntimeError("no sample")):
        result = fit(tmp_path, text_file)
    assert result.sample is None and result.val_loss and "no sample" in capsys.readouterr().err
    assert fit(tmp_path, text_file) == result


def test_a_run_is_finished_though_a_long_context_does_not_fit(tmp_path, text_file):
    score = Scorer.score

    def failing(self, *arguments, **options):
        if self.context == 64:
            raise MemoryError
        return score(self, *arguments, **options)

    with mock.patch.object(Scorer, "score", failing):
        result = fit(tmp_path, text_file, train={"eval_contexts": [64, 32]})
    assert result.val_loss_by_context == {64: None, 32: result.val_loss}


def test_a_signal_during_the_sample_stops_a_sweep(tmp_path, text_file):
    def sample(*_, tokens=None):
        if not tokens:
            os.kill(os.getpid(), signal.SIGTERM)
        return ""

    sweep = quillax.Sweep(tmp_path, [TOY, {"data": {"paths": text_file}}], {"train.seed": [0, 1]})
    with mock.patch.object(assess, "sample", sample), pytest.raises(quillax.Stopped):
        sweep.run()
    assert [path.parent.name for path in tmp_path.glob("*/result.json")] == ["train.seed=0"]


def test_a_token_file_that_changes_under_a_run_loses_no_step(tmp_path):
    ids = np.random.default_rng(0).integers(256, size=2**20, dtype="<u2")
    ids.tofile(data := tmp_path / "train.bin")
    sections = {"data": {"tokenizer": "bytes"}, "train": {"steps": 1000}}
    dispatch = loop.Loop._dispatch

    def truncating(*arguments):
        os.truncate(data, 2**12)
        return dispatch(*arguments)

    with (
        mock.patch.object(loop.Loop, "_dispatch", truncating),
        pytest.raises(quillax.InputError, match=r"train\.bin"),
    ):
        fit(tmp_path / "run", data, **sections)
    assert saved_steps(tmp_path / "run") == [losses(tmp_path / "run")[-1][0]]

    ids[100_000:200_000] = 0  # Between the samples that the fingerprint covers.
    ids.tofile(data)
    with pytest.raises(quillax.InputError, match="other data"):
        fit(tmp_path / "run", data, **sections)
