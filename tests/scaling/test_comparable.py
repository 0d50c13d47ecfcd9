"""Whatever is ranked, fitted or drawn together was measured in the same way."""

import csv
import itertools
import logging
import random
import shutil

import numpy as np
import pytest
import threadpoolctl

import quillax
from quillax.common import console
from quillax.model import Kernels, Transformer, flops_per_token
from quillax.model.weights import map_weights
from quillax.saved.run_folder import History, Origin, Run, RunFolder, TrainResult
from quillax.scaling import law
from quillax.scaling.law import Fitter, Law
from quillax.scaling.points import read_points
from tests.helpers import TOY, fit, metrics, prose

TRUE = Law(1.0, 60.0, 300.0, 0.4, 0.4)


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    """Runs on easy and hard text. The one that reads mostly the easy reports the lower loss."""
    folder = tmp_path_factory.mktemp("mixtures")
    (folder / "easy.txt").write_text(prose(20_000), encoding="utf-8")
    (folder / "hard.txt").write_text("".join(random.Random(0).choices("ABCDEFGHIJKL", k=20_000)))
    paths = [folder / "easy.txt", folder / "hard.txt"]
    for name, weights in {"skewed": (199, 1), "even": (1, 1)}.items():
        fit(folder / "runs" / name, paths, data={"weights": weights}, train={"steps": 40})
    return folder


def by_source(run):
    return list(metrics(run)[-1]["val_loss_by_source"].values())


def test_mixtures_are_ranked_on_one_weighting(mixtures):
    skewed, even = (mixtures / "runs" / name for name in ("skewed", "even"))
    assert metrics(skewed)[-1]["val_loss"] < metrics(even)[-1]["val_loss"]
    rows = quillax.compare(mixtures / "runs")
    assert [row["data.weights"] for row in rows] == [(1, 1), (199, 1)]
    for row, run in zip(rows, (even, skewed), strict=True):
        assert [row["val_loss[easy.txt]"], row["val_loss[hard.txt]"]] == by_source(run)
        assert row["val_loss"] == pytest.approx(np.mean(by_source(run)))
    assert rows[1]["difference"] == pytest.approx(rows[1]["val_loss"] - rows[0]["val_loss"])
    assert quillax.compare(skewed)[0]["val_loss"] == pytest.approx(metrics(skewed)[-1]["val_loss"])


def test_sources_are_matched_by_content_in_any_order(mixtures, tmp_path):
    paths = [shutil.copy(mixtures / f"{name}.txt", tmp_path) for name in ("hard", "easy")]
    fit(tmp_path / "turned", paths, data={"weights": (1, 3)})
    alone = fit(tmp_path / "alone", paths[1])
    even = mixtures / "runs" / "even"
    losses = [row["val_loss"] for row in quillax.compare([even, tmp_path])]
    assert losses == sorted([by_source(even)[0], by_source(tmp_path / "turned")[1], alone.val_loss])


def test_the_report_draws_and_orders_mixtures_on_that_weighting(mixtures, tmp_path):
    quillax.write_report(mixtures / "runs", tmp_path / "page.html", tmp_path, "svg")
    with (tmp_path / "validation.csv").open(encoding="utf-8-sig") as file:
        drawn = {row["series"]: float(row["nats a token"]) for row in csv.DictReader(file)}
    means = {name: np.mean(by_source(mixtures / "runs" / name)) for name in ("even", "skewed")}
    assert drawn == pytest.approx(means)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.index("<h3>even") < page.index("<h3>skewed")


def finished(folder, loss, fingerprint="a", origin=None, costs=(1, 1, 1.0), **sections):
    config = quillax.Config.from_preset(data={"paths": "/text"}).updated(sections).resolved()
    history = History(2, fingerprint, fingerprint.split()[:1], origin=origin)
    RunFolder(folder).write(Run(config, quillax.load_tokenizer("bytes"), history))
    RunFolder(folder).finish(TrainResult(2, *costs, loss, loss, None, None))


@pytest.mark.parametrize(
    "other",
    [
        {"fingerprint": "b", "data": {"paths": "/other"}},
        {"fingerprint": "b"},
        {"data": {"validation": 0.2}},
        {"model": {"architecture": "encoder"}},
    ],
    ids=["other text", "an edited file", "another share held out", "masked tokens"],
)
def test_losses_on_different_text_are_never_subtracted(tmp_path, other):
    finished(tmp_path / "first", 3.0)
    finished(tmp_path / "second", 3.5, optimizer={"learning_rate": 0.5})
    finished(tmp_path / "third", 1.0, **other)
    rows = {row["val_loss"]: row for row in quillax.compare(tmp_path)}
    assert {loss: row["difference"] for loss, row in rows.items()} == {3: None, 3.5: 0.5, 1: None}
    assert rows[3]["scored_on"] == rows[3.5]["scored_on"] != rows[1]["scored_on"]


def test_one_validation_file_makes_any_corpora_comparable(tmp_path):
    for name, loss in ("a", 3.0), ("b", 2.0):
        finished(tmp_path / name, loss, f"{name} held", data={"paths": name, "validation": "/held"})
    assert [row["difference"] for row in quillax.compare(tmp_path)] == [None, 1.0]


def test_branches_of_different_runs_are_not_averaged(tmp_path):
    for name, loss in ("a", 3.0), ("b", 2.0):
        finished(tmp_path / name, loss, origin=Origin(f"parent-{name}", 1, is_branch=True))
    rows = quillax.compare(tmp_path)
    assert [(row["from"], row["val_loss"]) for row in rows] == [
        ("parent-b@1", 2),
        ("parent-a@1", 3),
    ]


def real_costs(size, **settings):
    """The weights in matmuls and the FLOPs a token, from the model itself."""
    config = quillax.Config.from_preset(model={"size": size} | settings)
    model = Transformer.sized(config.model, 259, Kernels())
    sizes = []
    map_weights(
        lambda w: w.is_matrix and "layers" in w.axes and sizes.append(np.prod(w.shape)), model
    )
    return int(sum(sizes)) + model.vocab_size * size, flops_per_token(model)


def dialled_sweep(folder, **settings):
    for budget, size in itertools.product([1e12, 3e12, 1e13], [32, 48, 80]):
        parameters, cost = real_costs(size, **settings)
        tokens = round(budget / cost)
        costs = tokens, parameters, float(tokens * cost)
        loss = TRUE.loss(parameters, tokens)
        finished(folder / f"{budget}-{size}", loss, costs=costs, model={"size": size} | settings)
    return folder


@pytest.mark.parametrize(
    "settings",
    [{}, {"head_dim": 32, "kv_heads": 1, "mlp": "gelu"}, {"window": 8, "mlp_ratio": 2}],
    ids=str,
)
def test_a_predictions_figures_belong_to_the_size_that_it_names(tmp_path, settings):
    points = read_points(dialled_sweep(tmp_path, **settings))
    assert {*points.parameters} == {real_costs(size, **settings)[0] for size in (32, 48, 80)}
    for budget in 1e8, 1e14:
        found = quillax.fit(tmp_path, budget, bootstrap=20)
        best = found.prediction
        parameters, cost = real_costs(best.size, **settings)
        assert (best.parameters, best.tokens) == (parameters, pytest.approx(budget / cost))
        assert best.loss == pytest.approx(TRUE.loss(parameters, budget / cost), rel=1e-3)
        is_below = any("the smallest run" in warning for warning in found.warnings)
        assert is_below == (best.size == 16) == (budget == 1e8)


@pytest.mark.parametrize("architecture", ["encoder", "encoder-decoder"])
def test_other_architectures_weights_are_counted(tmp_path, architecture):
    points = read_points(dialled_sweep(tmp_path, architecture=architecture))
    expected = real_costs(32, architecture=architecture)
    assert points.parameters.min() == expected[0]
    assert (32, *expected) in points.sizes


def test_a_fit_keeps_to_one_blas_thread_and_shows_progress(monkeypatch, capsys):
    grid = np.array([*itertools.product([1e7, 1e8, 1e9], [1e9, 1e10, 1e11])]).T
    solve, threads = Fitter._solve, set()

    def watched(*arguments):
        result = solve(*arguments)
        pools = threadpoolctl.threadpool_info()
        threads.update(pool["num_threads"] for pool in pools if pool["user_api"] == "blas")
        return result

    monkeypatch.setattr(law.Fitter, "_solve", watched)
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(console.log, "level", logging.INFO)
    with threadpoolctl.threadpool_limits(2, "blas"):
        Fitter(*grid, TRUE.loss(*grid)).resampled(20)
    assert threads == {1}
    assert "fitting" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_of_mixtures_and_tokenizers_is_ranked_in_bits_on_one_weighting(mixtures, tmp_path):
    paths = [mixtures / "easy.txt", mixtures / "hard.txt"]
    quillax.train_tokenizer(tmp_path / "bpe.json", quillax.DataConfig(paths=paths), 300)
    grid = {"data.weights": [(9, 1), (1, 1)], "data.tokenizer": ["bytes", tmp_path / "bpe.json"]}
    settings = [TOY, {"data": {"paths": paths}, "train": {"steps": 5}}]
    rows = quillax.Sweep(tmp_path / "sweep", settings, grid).run()
    lasts = [metrics(tmp_path / "sweep" / row["name"])[-1] for row in rows]
    means = [np.mean([*last["val_bits_per_byte_by_source"].values()]) for last in lasts]
    assert [row["val_bits_per_byte"] for row in rows] == pytest.approx(means)
    ranked = [row["val_bits_per_byte"] for row in quillax.compare(tmp_path / "sweep")]
    assert ranked == pytest.approx(sorted(means))
