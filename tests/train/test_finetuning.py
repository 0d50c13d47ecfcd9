import io
import json
import shutil
import sys

import jax
import numpy as np
import pytest

import quillax
from quillax.cli import main
from quillax.inspection.data import batch_of
from tests.helpers import (
    GPT2,
    assert_same_run,
    assert_trees_close,
    chat,
    fit,
    losses,
    random_run,
    saved_state,
    toy_model,
    write_lines,
)
from tests.numpy_model import numpy_logits, token_losses
from tests.serve.test_server import client_for, serving

ANSWERS = {"cat": "meow", "dog": "woof woof", "cow": "moo", "fox": "春?"}


def finetune(folder, parent, data, stop_after=None, **sections):
    base = {"data": {"paths": data}, "train": {"log_every": 1, "precision": "float32"}}
    config = quillax.finetuning(parent, folder, base | {"mesh": {"data": 1}}, sections)
    return quillax.Trainer(config, folder, parent).fit(stop_after)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    records = [{"messages": chat(*pair)} for pair in ANSWERS.items()]
    return write_lines(tmp_path_factory.mktemp("chats") / "chats.jsonl", records)


def test_the_first_loss_is_the_mean_over_the_replies_alone(random_model, tmp_path):
    conversations = [
        chat("a", "bc", "d", "e"),
        chat("f", "g"),
        chat("h", "ijk"),
        chat("l" * 99, "m"),
    ]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": each} for each in conversations])
    each = []
    for messages in conversations[:3]:
        for turn in range(1, len(messages), 2):
            prompt, reply = (
                random_model.chat_ids(messages[:turn]),
                [*messages[turn]["content"].encode(), 258],
            )
            logits = random_model.reference(prompt + reply[:-1])[len(prompt) - 1 :]
            each += token_losses(logits, reply).tolist()
    settings = {"batch_size": 2, "micro_batch_size": 1}
    assert finetune(tmp_path / "run", random_model.folder, path, train=settings).step == 1
    assert losses(tmp_path / "run") == [(1, pytest.approx(np.mean(each), rel=1e-5))]
    score = random_model.evaluate(path)
    assert (score.tokens, score.loss) == (11, pytest.approx(np.mean(each), rel=1e-5))


@pytest.mark.slow
def test_learned_replies_come_back_and_stop_even_after_export(
    trained_run, chats, tmp_path, capsys, monkeypatch
):
    flags = [
        "--train.steps=120",
        "--train.batch-size=4",
        "--optimizer.learning-rate=1e-3",
        "--mesh.data=1",
    ]
    command = ["finetune", tmp_path / "run", "--from", trained_run[0], "--data", chats, *flags]
    assert main([*map(str, command), "--model.context=40"]) == 0
    quillax.export(tmp_path / "run", tmp_path / "exported")
    for model in map(quillax.load, (tmp_path / "run", tmp_path / "exported")):
        for question, answer in ANSWERS.items():
            (reply,) = model.chat(chat(question), temperature=0)
            assert (reply.text, reply.finish_reason) == (answer, "stop")

    with serving(model) as url:
        create = client_for(url).chat.completions.create
        served = create(model="any", messages=chat("dog"), temperature=0)
    (choice,) = served.choices
    assert (choice.message.content, choice.finish_reason) == ("woof woof", "stop")
    trained = [row.token_ids for row in batch_of(tmp_path / "run", 1)]
    assert [*model.chat_ids(chat("dog")), *b"woof woof", 258] in trained
    assert served.usage.prompt_tokens == len(model.chat_ids(chat("dog")))

    capsys.readouterr()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"cat\n\n/clear\nfox\r\ncow\n")))
    assert main(["chat", str(tmp_path / "run"), "--temperature=0"]) == 0
    out, err = capsys.readouterr()
    assert (out, err.count("oldest turn")) == ("meow\n春?\nmoo\n", 1)


@pytest.mark.slow
def test_lora_moves_only_adapters_resumes_shards_and_merges(random_model, chats, tmp_path):
    settings = {"model": {"lora_rank": 2}, "train": {"steps": 6, "batch_size": 2}}
    parent = shutil.copytree(random_model.folder, tmp_path / "parent")
    finetune(tmp_path / "whole", parent, chats, **settings)
    finetune(tmp_path / "split", parent, chats, **settings, mesh={"fsdp": 2, "tensor": 2})
    finetune(tmp_path / "halves", parent, chats, 3, **settings)
    before = saved_state(parent)["params"]
    shutil.rmtree(parent)
    finetune(tmp_path / "halves", parent, chats, **settings)
    assert_same_run(tmp_path / "halves", tmp_path / "whole")
    state = saved_state(tmp_path / "whole")
    assert_trees_close(saved_state(tmp_path / "split")["params"], state["params"], 2e-3)

    after = dict(jax.tree.leaves_with_path(state["params"]))
    assert all(np.array_equal(after.pop(path), x) for path, x in jax.tree.leaves_with_path(before))
    assert len(after) == 14
    assert sum(map(np.size, jax.tree.leaves(state["optimizer"]))) == 1 + 2 * sum(
        map(np.size, after.values())
    )

    ids = list(range(20))
    expected = numpy_logits(toy_model(kv_heads=2, lora_rank=2), state["params"], ids)
    assert np.abs(expected - random_model.reference(ids)).max() > 0.05
    quillax.export(tmp_path / "whole", tmp_path / "exported")
    for folder in "whole", "exported":
        actual = quillax.load(tmp_path / folder, "float32").logits(ids)
        np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_an_imported_model_learns_text_and_keeps_its_context(text_file, tmp_path, capsys):
    random_run(tmp_path / "random", **GPT2)
    quillax.export(tmp_path / "random", tmp_path / "hf")
    settings = {"train": {"steps": 10, "sequence_length": 16}}
    result = finetune(tmp_path / "run", tmp_path / "hf", text_file, **settings)
    before = float(capsys.readouterr().err.partition("step 0: val loss ")[2].partition(",")[0])
    assert (result.val_loss < before - 0.3, result.tokens) == (True, 10 * 8 * 16)
    shutil.rmtree(tmp_path / "hf")
    assert quillax.load(tmp_path / "run").logits([1] * 32).shape == (32, 259)
    with pytest.raises(quillax.InputError, match=r"model\.context was 32, now 64"):
        finetune(tmp_path / "longer", tmp_path / "run", text_file, model={"context": 64})


@pytest.mark.parametrize("frozen", [True, False])
def test_a_new_model_can_start_from_anothers_embeddings(random_model, text_file, tmp_path, frozen):
    settings = {"steps": 3, "embeddings_from": random_model.folder}
    fit(tmp_path / "run", text_file, train=settings, optimizer={"freeze_embeddings": frozen})
    given, own = (
        saved_state(run)["params"]["embedding"][:259]
        for run in (random_model.folder, tmp_path / "run")
    )
    assert np.array_equal(own, given) == frozen
    assert np.corrcoef(own.ravel(), given.ravel())[0, 1] > 0.99
    with pytest.raises(quillax.InputError, match=r"--model\.width 32"):
        fit(tmp_path / "wide", text_file, train=settings, model={"width": 64})


def test_a_dry_run_says_what_cannot_be_exported(tmp_path, capsys):
    flags = ["--dry-run", "--json", "--model.window=8"]
    assert (
        main(["train", str(tmp_path), *flags])
        == main(["train", str(tmp_path), *flags, "--model.positions=none"])
        == 0
    )
    windowed, unordered = (
        json.loads(line)["export"] for line in capsys.readouterr().out.splitlines()
    )
    assert (windowed["hf"], "model.window" in windowed["gguf"]) == ("qwen3", True)
    assert "cannot have model.positions none" in unordered["hf"]
