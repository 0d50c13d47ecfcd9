import csv
import io
import json

import numpy as np
import pytest
import scipy.stats

import quillax
from quillax.cli import main
from quillax.report.figures import by_context
from quillax.scaling.coordinates import coordinate_check
from quillax.scaling.runs import read_runs
from quillax.scaling.spreadsheets import as_csv
from tests.helpers import (
    TOY,
    assert_same_run,
    assert_trees_close,
    fit,
    saved_state,
    snapshot,
    toy_config,
)

RATES = {"optimizer.learning-rate": [0.03, 0.003, 1e30], "train.seed": [0, 1, 2]}


def sweep(folder, data, *settings, **options):
    return quillax.Sweep(folder, [TOY, {"data": {"paths": data}}, *settings], **options)


@pytest.fixture(scope="module")
def swept(tmp_path_factory, text_file):
    made = sweep(tmp_path_factory.mktemp("sweep"), text_file, grid=RATES)
    assert [row["index"] for row in made.run(4)] == [4]
    return made, made.run()


def test_cells_are_ordinary_runs_and_a_second_time_nothing_is_done(swept, text_file, tmp_path):
    made, rows = swept
    assert [row["status"] for row in rows] == ["finished"] * 6 + ["diverged"] * 3
    fit(tmp_path / "alone", text_file, optimizer={"learning_rate": 0.003}, train={"seed": 2})
    assert_same_run(made.folder / "optimizer.learning-rate=0.003,train.seed=2", tmp_path / "alone")
    before = snapshot(made.folder)
    assert made.run() == rows
    with pytest.raises(quillax.InputError, match=r"train\.steps was 20, now 21"):
        sweep(made.folder, text_file, {"train": {"steps": 21}}, grid=RATES).run()
    assert snapshot(made.folder) == before


def test_cells_of_one_shape_compile_once(text_file, tmp_path, compilations):
    grid = {"optimizer.weight-decay": [0, 0.1], "train.steps": [3, 4]}
    sweep(tmp_path, text_file, grid=grid).run(0)
    compilations()
    sweep(tmp_path, text_file, grid=grid).run()
    assert compilations() == []


def test_comparison_pairs_by_seed(swept, capsys):
    made, rows = swept
    fast, slow = np.array([row["val_loss"] for row in rows[:6]]).reshape(2, 3)
    best, second, lost = quillax.compare(made.folder)
    assert (best["optimizer.learning-rate"], best["n"], best["val_loss"]) == (
        0.03,
        3,
        pytest.approx(fast.mean()),
    )
    assert (best["low"], best["high"]) == pytest.approx(
        scipy.stats.ttest_1samp(fast, 0).confidence_interval(0.9)
    )
    paired = scipy.stats.ttest_rel(slow, fast).confidence_interval(0.9)
    assert (second["difference_low"], second["difference_high"]) == pytest.approx(paired)
    assert (lost["n"], lost["diverged"], lost["val_loss"]) == (0, 3, None)
    assert main(["compare", str(made.folder), "--csv"]) == 0
    assert [row["diverged"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == [
        "0",
        "0",
        "3",
    ]


def test_a_cell_of_csv_is_never_a_formula():
    row = {"a": "=1+1", "b": " @x", "c": ("-y",), "d": -1.5, "e": "a;=b"}
    assert as_csv([row]).splitlines()[1] == '''"'=1+1","' @x","'-y",-1.5,"a;=b"'''


def test_a_cooldown_equals_a_run_of_its_own(text_file, tmp_path):
    schedule = {"optimizer": {"warmup": 0.1, "decay": 0.25}}
    made = sweep(tmp_path / "sweep", text_file, schedule, cooldowns=[40 * 256, 8 * 256, 20 * 256])
    costs = [row["flops"] / row["tokens"] * row["steps"] for row in made.dry_run()]
    assert np.array(costs) / costs[2] * 40 == pytest.approx([2, 5, 40])
    rows = made.run()
    for row, steps in zip(rows, (8, 20, 40), strict=True):
        own = {"warmup": 4 / steps, "decay": 0.25}
        fit(tmp_path / f"{steps}", text_file, train={"steps": steps}, optimizer=own)
        assert_trees_close(
            saved_state(made.folder / row["name"]), saved_state(tmp_path / f"{steps}"), 0
        )
    assert made.run() == rows


def test_isoflop_cells_spend_their_budgets_around_twenty_tokens_a_parameter(tmp_path, capsys):
    assert main(["sweep", str(tmp_path / "new"), "--flops=1e13,1e14", "--dry-run", "--json"]) == 0
    cells = json.loads(capsys.readouterr().out)["cells"]
    assert [cell["flops"] for cell in cells] == pytest.approx([1e13] * 5 + [1e14] * 5, rel=0.01)
    assert all(10 < cell["tokens"] / cell["parameters"] < 40 for cell in (cells[2], cells[7]))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "what varies"),
        (["--grid", "train.sed=1,2"], "Did you mean train.seed"),
        (["--grid", "train.steps=10,1e1"], "different values"),
        (["--grid", "model.heads=4,5"], "multiple of model.heads"),
        (["--grid", "train.seed=1,2", "--index=2"], "from 0 to 1"),
        (["--flops=1e6"], "too little"),
        (["--flops=nan"], "train.flops cannot"),
        (["--flops=1e12", "--model.width=64"], "chooses the widths"),
        (["--grid", "model.size=32,64", "--size=64"], "chooses the widths"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_starts(text_file, tmp_path, capsys, flags, message):
    assert main(["sweep", str(tmp_path / "new"), "--data", str(text_file), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_the_size_dial_yields_to_other_settings():
    base = quillax.Config.from_preset("base-160m")
    dialled = base.updated({"model": {"size": "768"}})
    assert (dialled.model.layers, dialled.model.heads, dialled.train.batch_size) == (12, 12, 40)
    own = base.updated({"train": {"batch_size": 3}, "model": {"layers": 5, "size": 768}})
    assert (own.model.width, own.model.layers, own.train.batch_size) == (768, 5, 3)


@pytest.mark.parametrize("name", ["muon", "adamw"])
@pytest.mark.slow
def test_the_coordinate_check_is_flat_only_with_scaling(text_file, name):
    for scaled in True, False:
        config = toy_config(
            text_file, model={"layers": 1}, optimizer={"name": name, "width_scaled": scaled}
        )
        check = coordinate_check(config, [32, 256])
        assert check.is_flat == scaled, check
        assert scaled or check.slopes["logits"] > 0.5


def test_cells_are_scored_past_their_context_where_they_can_be(tmp_path, text_file):
    settings = TOY, {"data": {"paths": [text_file], "validation": text_file}}
    contexts = {"train": {"eval_contexts": [32, 128]}}
    grid = {"model.positions": ["alibi", "learned"]}
    alibi, learned = quillax.Sweep(tmp_path / "s", [*settings, contexts], grid).run()
    assert (learned["at_32"], learned["at_128"]) == (learned["val_loss"], None)
    score = quillax.load(tmp_path / "s" / alibi["name"], "float32").evaluate(text_file, 128)
    assert alibi["at_128"] == pytest.approx(score.loss, rel=1e-5) != alibi["at_32"]
    assert [len(each.x) for each in by_context(read_runs(tmp_path / "s"))[0].series] == [2, 2, 1, 1]
