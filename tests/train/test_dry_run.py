import gzip
import json
from unittest import mock

import pytest

import quillax
from quillax.cli import main
from quillax.data.corpus import vocabulary_size
from tests.data.helpers import prepare
from tests.helpers import TOY, chat, prose, snapshot, toy_config, toy_flags, write_lines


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
    small = quillax.Trainer(quillax.Config.from_preset("base-1b", mesh={"data": 1}), "unused")
    assert small.dry_run("h100").remat == "none"
    assert small.dry_run("h200").micro_batch_size > small.dry_run("a100").micro_batch_size > 4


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


def described(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--dry-run", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_an_existing_run_is_described_as_it_would_resume(tmp_path, text_file, capsys):
    (data := tmp_path / "text.txt.gz").write_bytes(gzip.compress(text_file.read_bytes()))
    flags = ["train", tmp_path / "run", "--data", data, "--train.epochs=1", "--mesh.data=1"]
    assert main([*map(str, flags), "--model.context=32", "--stop-after=3"]) == 0
    steps = json.loads((tmp_path / "run" / "quillax-run.json").read_bytes())["history"]["steps"]
    before = snapshot(tmp_path)
    found = described(capsys, *flags, "--model.context=32")
    assert (found["steps"], found["steps_done"]) == (steps, 3)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_fine_tuning_on_chats_is_described_as_it_runs(tmp_path, random_model, capsys):
    chats = [{"messages": chat(f"Say {n}.", f"{n}")} for n in range(60)]
    flags = "finetune", tmp_path / "run", "--from", random_model.folder, "--mesh.data=1"
    flags += "--data", write_lines(tmp_path / "chats.jsonl", chats), "--train.epochs=1"
    found = described(capsys, *flags)
    assert not (tmp_path / "run").exists()
    assert main([*map(str, flags), "--json"]) == 0
    done = json.loads(capsys.readouterr().out)
    assert found["steps"] == done["step"] and found["epochs_are_exact"]
    assert all(found[key] == done[key] for key in ("tokens", "parameters", "flops"))


@pytest.mark.parametrize(
    "words",
    [
        "{run} --data {text} --model.width=64",
        "{run} {same} --data other.txt",
        "{run} {same} --rewind=7",
        "{run} {same} --train.skip-batches=3",
        "{run} --from {run}",
        ". --data {text}",
        "new --data {text} --stop-after=0",
        "new --data {text} --rewind=5",
        "new --data {text} --from-step=5",
        "new --data {text} --data.validation=absent.txt",
        "new --data short.txt",
        "new --from {run} --from-step=7",
        "new --from {run} --from-step=60",
        "new --from {run} --from-step=60 --data other.txt",
        "new --from {run} --model.width=64",
    ],
)
def test_a_dry_run_refuses_what_the_run_would(
    tmp_path, monkeypatch, trained_run, text_file, capsys, words
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.txt").write_text(prose(5000, seed=1), "utf-8")
    (tmp_path / "short.txt").write_text("Too short to fill one row of the model.")
    same = toy_flags(text_file, train={"steps": 60})
    same = " ".join(map(str, same[2:] if "--data" in words else same))
    command = ["train", *words.format(run=trained_run[0], text=text_file, same=same).split()]
    assert main(command) == 2
    refusal = capsys.readouterr().err.partition("quillax: ")[2]
    assert main([*command, "--dry-run"]) == 2
    assert capsys.readouterr().err.endswith(refusal)


def test_prepared_data_outranks_a_presets_tokenizer(tmp_path, text_file, capsys):
    preset = "base-1b"
    prepare(tmp_path / "prepared", text_file)
    flags = ["--preset", preset, "--data", tmp_path / "prepared"]
    with mock.patch("quillax.tokenizers.vocabularies._from_tiktoken", side_effect=AssertionError):
        assert described(capsys, "train", tmp_path / "run", *flags)["epochs_are_exact"]
        config = quillax.Config.from_preset(preset).updated(
            TOY, {"model": {"kv_heads": 2}, "data": {"paths": flags[3]}}
        )
        quillax.Trainer(config, tmp_path / "run").fit(1)
        assert quillax.load_tokenizer(tmp_path / "run").name == "bytes"
    raw = quillax.Config.from_preset(preset, data={"paths": text_file})
    assert vocabulary_size(raw.data) == 50_257
