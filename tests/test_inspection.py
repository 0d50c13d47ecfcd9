import json

import numpy as np
import pytest

import quillax
from quillax.cli import main
from quillax.inspection.attention import attention_maps, by_character
from quillax.inspection.neighbors import neighbors
from tests.helpers import random_run
from tests.numpy_model import numpy_hidden


def test_attention_equals_numpy_in_all_three_places(tmp_path):
    model, params = random_run(tmp_path, architecture="encoder-decoder", kv_heads=2)
    lm, seen = quillax.load(tmp_path, "float32"), []
    maps = {each.name: each for each in attention_maps(lm, "春a风", "xyz")}
    numpy_hidden(model, params, [256, *b"xyz"], [256, *"春a风".encode()], seen)
    for name, starts in {"encoder": (0, 4), "decoder": (8, 16), "cross": (12, 20)}.items():
        np.testing.assert_allclose(maps[name].weights, [seen[n : n + 4] for n in starts], atol=1e-5)

    queries, keys, weights = by_character(lm.tokenizer, maps["encoder"])
    assert queries == keys == ["<|endoftext|>", "春", "a", "风"]
    assert weights[0, 0, 1, 3] == pytest.approx(seen[0][1:4, 5:].sum() / 3, rel=1e-4)


def test_next_tokens_at_any_temperature(random_model, capsys):
    logits = random_model.reference(b"ab")[-1]
    logits[257] = -np.inf
    flags = "--text=ab", "--temperature=0.5", "--top=4", "--precision=float32", "--json"
    assert main(["inspect", "next", str(random_model.folder), *flags]) == 0
    found, order = json.loads(capsys.readouterr().out)["tokens"], np.argsort(-logits)[:4]
    assert [each["token_id"] for each in found] == order.tolist()
    assert [each["logit"] for each in found] == pytest.approx(logits[order], abs=1e-4)
    odds = np.exp(2 * logits)
    assert [each["probability"] for each in found] == pytest.approx(odds[order] / odds.sum(), 1e-3)
    assert [each.probability for each in random_model.next_tokens("ab", 2, 0)] == [1, 0]
    with pytest.raises(quillax.InputError, match="temperature cannot be -1"):
        random_model.next_tokens("ab", temperature=-1)


def test_arithmetic_finds_a_planted_neighbour(tmp_path):
    random_run(tmp_path)
    lm = quillax.load(tmp_path, "float32")
    table = np.array(lm.params["embedding"])
    a, b, c = (table[n] / np.linalg.norm(table[n]) for n in b"abc")
    table[ord("z")], table[ord("A")] = 5 * (a - b + c), a - b + c
    lm.params["embedding"] = table
    found = neighbors(lm, "a - b + c", top=2)
    assert [each.text for each in found.terms] == ["a", "b", "c"]
    assert (found.neighbors[0].text, found.neighbors[0].similarity) == ("z", pytest.approx(1, 1e-5))
    assert found.neighbors[1].similarity < 0.9


def test_a_page_replaces_only_another_page(random_model, tmp_path):
    command = [
        "inspect",
        "neighbors",
        str(random_model.folder),
        "--text=<b>",
        f"--out={tmp_path}/a",
    ]
    assert main(command) == main(command) == 0
    assert "<b>" not in (tmp_path / "a").read_text("utf-8")
    (tmp_path / "a").write_text("mine")
    assert (main(command), (tmp_path / "a").read_text()) == (2, "mine")


def test_a_model_without_attention_has_no_maps(tmp_path):
    random_run(tmp_path, pattern=("convolution",))
    with pytest.raises(quillax.InputError, match="no attention layers"):
        attention_maps(quillax.load(tmp_path), "a cat")
