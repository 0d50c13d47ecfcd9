import json
from unittest import mock

import pytest

import quillax
from quillax.cli import main
from tests.data.helpers import prepare
from tests.helpers import snapshot, toy_config


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("gpt2-124m", 124_439_808),
        ("gpt2-355m", 354_823_168),
        ("gpt2-774m", 774_030_080),
        ("gpt2-1.5b", 1_557_611_200),
        ("llama-8b", 8_030_261_248),
        ("gpt3-175b", 174_604_259_328),
        ("llama-405b", 405_853_388_800),
    ],
)
def test_published_sizes_with_no_data_and_no_such_mesh(
    preset, parameters, tmp_path, capsys, compilations
):
    flags = ["--preset", preset, "--dry-run", "--json", "--mesh.fsdp=64", "--mesh.data=8"]
    assert main(["train", str(tmp_path / "run"), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["parameters"] == parameters
    assert 5.5 < found["flops"] / found["tokens"] / parameters < 6.8
    assert found["bytes_per_device"] > 12 * parameters / 64
    assert compilations() == [] and not (tmp_path / "run").exists()


def test_less_memory_means_smaller_micro_batches_and_then_recomputation():
    def plan(fsdp):
        config = quillax.Config.from_preset("llama-8b", mesh={"data": 1, "fsdp": fsdp})
        return quillax.Trainer(config, "unused").dry_run("h100")

    assert not plan(1).fits
    assert plan(4).fits and plan(4).remat != "none"
    wide = quillax.Config.from_preset("gpt3-175b", mesh={"data": 4, "fsdp": 32, "tensor": 8})
    assert quillax.Trainer(wide, "unused").dry_run("h100").micro_batch_size * 2048 >= 2**14
    small = quillax.Trainer(quillax.Config.from_preset("base-160m", mesh={"data": 1}), "unused")
    assert small.dry_run("h100").remat == "none"
    assert small.dry_run("h200").micro_batch_size > small.dry_run("a100").micro_batch_size > 8


def test_epochs_are_counted_without_tokenizing(tmp_path, text_file):
    (tmp_path / "new.txt").write_bytes(text_file.read_bytes())
    prepare(tmp_path / "prepared", text_file)
    for data in tmp_path / "new.txt", tmp_path / "prepared":
        before = snapshot(tmp_path)
        trainer = quillax.Trainer(toy_config(data, train={"epochs": 2}), tmp_path / "run")
        with mock.patch("quillax.data.corpus.prepared_in_cache", side_effect=AssertionError):
            found = trainer.dry_run()
        assert found.steps == pytest.approx(2 * 0.95 * text_file.stat().st_size / 256, abs=1)
        assert found.epochs == {str(data): pytest.approx(2, rel=0.01)}
        assert snapshot(tmp_path) == before
    with pytest.raises(quillax.InputError, match="needs data"):
        quillax.Trainer(toy_config(train={"epochs": 2}), "unused").dry_run()
