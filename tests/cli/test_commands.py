import json
import os
import pty
import subprocess
import sys

import msgspec
import pytest

import quillax
from quillax.cli import VERBS, main
from tests.helpers import finish, snapshot, start, toy_flags


def test_train_generate_and_eval(tmp_path, text_file):
    out, err = finish(start("train", "run", *toy_flags(text_file), "--json", cwd=tmp_path))
    trained = json.loads(out)
    assert {"step", "tokens", "parameters", "val_loss", "val_bits_per_byte"} < trained.keys()
    assert trained["tokens_per_second"] > 0
    assert "Kernels: float32 matmuls" in err

    model, run = quillax.load(tmp_path / "run"), tmp_path / "run"
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out, _ = finish(start("generate", run, "--prompt", "--春", "--seed", 4, env=ascii_locale))
    assert out == model.generate("--春", seed=4)[0].text + "\n"

    out, _ = finish(start("eval", run, "--data", text_file, "--stride", 16, "--json"))
    assert json.loads(out) == pytest.approx(vars(model.evaluate(text_file, stride=16)))


def test_a_file_of_prompts(tmp_path, trained_run, capsys):
    prompts = ["the cat sat on the mat and", "", "春风"]
    lines = [json.dumps({"prompt": prompt, "id": 1}, ensure_ascii=False) for prompt in prompts]
    (tmp_path / "in.jsonl").write_text("\r\n\r\n".join(lines), "utf-16")
    flags = ["--input", str(tmp_path / "in.jsonl"), "--top_k=5", "--seed", "1", "--json"]
    assert main(["generate", str(trained_run[0]), *flags]) == 0
    expected = quillax.load(trained_run[0]).generate(prompts, top_k=5, seed=1)
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == list(
        map(msgspec.to_builtins, expected)
    )


def test_a_terminal_gets_a_bar(tmp_path, text_file):
    screen, terminal = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "quillax",
        "train",
        tmp_path,
        *toy_flags(text_file),
        "--mesh.data=1",
    ]
    wide = os.environ | {"COLUMNS": "150", "TERM": "xterm"}
    with subprocess.Popen(command, stderr=terminal, stdout=subprocess.DEVNULL, env=wide) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # Reading ends this way once the child has gone.
            while True:
                shown += os.read(screen, 4096) or os.read(-1, 1)
    assert process.returncode == 0
    assert "━" in shown.decode() and "tokens/s" in shown.decode()


@pytest.mark.parametrize("verb", ["", *VERBS])
def test_help_does_not_import_jax(verb):
    out, err = finish(start(*verb.split(), "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}))
    assert "usage:" in out
    assert "| quillax.cli" in err and " jax\n" not in err


BAD_INPUT = {
    "train new --data missing.txt": "missing.txt was not found",
    "train new --data empty.txt": "empty.txt is empty",
    "train new --data short.txt": "has 39 tokens to train on, and context 64 needs at least 65",
    "train new --data text.txt --data.validation empty.txt": "empty.txt is empty",
    "train new": "No data",
    "train new --data text.txt --model.heads 5": "(64) must be a multiple of model.heads (5)",
    "train new --data text.txt --model.heads 64": "RoPE needs an even head size",
    "train new --data text.txt --model.kv-heads 3": "multiple of model.kv-heads (3)",
    "train new --data text.txt --model.vocab-size 9": "below the tokenizer's 259",
    "train new --data text.txt --mesh.fsdp 3": "devices, but there are 8",
    "train new --data text.txt --train.micro-batch-size 5": "must be a multiple",
    "train new --data text.txt --model.width 1e6": "GiB a device",
    "eval RUN --data text.txt --context 0": "must be from 1 to",
    "train new --data text.txt --model.width 65536 --model.layers 99": "GiB a device",
    "train new --data text.txt --model.vocab-size 1e15": "<= 16777216",
    "train new --data text.txt --model.widht 8": "Did you mean --model.width?",
    "train new --data text.txt --train.steps -1": "train.steps cannot be '-1'",
    "train new --data text.txt --preset tiyn": "Did you mean tiny?",
    "train new --data text.txt --data.tokenizer gtp2": "Did you mean gpt2?",
    "train new --data text.txt --config missing.toml": "missing.toml was not found",
    "train other --data text.txt": "holds something else (thesis.tex)",
    "train text.txt --data text.txt": "is a file",
    "train text.txt/new --data text.txt": "Cannot write",
    f"generate RUN --prompt {'x' * 33}": "33 tokens, but the model's context is 32",
    "generate RUN --prompt a --temperature -1": "temperature cannot be",
    "generate RUN --prompt a --precision half": "precision cannot be 'half'",
    "generate RUN --input wrong.jsonl": "wrong.jsonl, line 2: expected",
    "generate RUN": "--prompt --input is required",
    "generate other --prompt a": "is not a Quillax run",
    "generate missing --prompt a": "was not found",
    "eval RUN --data empty.txt": "empty.txt is empty",
    "eval RUN --data text.txt --context 20000": "must be from 1 to 16,384",
    "eval RUN --data text.txt --stride 0": "stride is 0",
}


@pytest.mark.parametrize("command", BAD_INPUT)
def test_bad_input_is_refused_before_anything_is_compiled_or_written(
    command, tmp_path, trained_run, monkeypatch, capsys, compilations
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    for name, text in {
        "text.txt": "some text " * 100,
        "short.txt": "some text " * 4,
        "empty.txt": "",
        "wrong.jsonl": '{"prompt": "a"}\n{"text": "b"}',
        "other/thesis.tex": "years of work",
    }.items():
        (tmp_path / name).write_text(text)
    before = snapshot(tmp_path)

    assert main([word.replace("RUN", str(trained_run[0])) for word in command.split()]) == 2
    out, err = capsys.readouterr()
    assert BAD_INPUT[command] in err
    assert (out, len(err.splitlines())) == ("", 1)
    assert compilations() == []
    assert snapshot(tmp_path) == before and not (tmp_path / "new").exists()
