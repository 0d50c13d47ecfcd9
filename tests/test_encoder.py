import json

import numpy as np
import pytest

import quillax
from quillax.batch import UNSCORED, Tokens
from quillax.cli import main
from quillax.data.batching.masking import masked
from tests.helpers import fit, random_run, write_lines
from tests.numpy_model import numpy_hidden, numpy_logits

BYTES = quillax.load_tokenizer("bytes")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder") / "run"
    return folder, *random_run(folder, architecture="encoder")


def test_masking_has_berts_shares_and_follows_from_the_row_alone():
    ids = np.random.default_rng(0).integers(0, 256, (400, 101))
    ids[:, 50] = BYTES.end_of_text
    tokens, targets = masked(Tokens(ids), BYTES, np.arange(400))
    chosen = targets != UNSCORED
    assert (chosen.sum(axis=1) == 15).all() and not chosen[:, 50].any()
    assert (targets == ids)[chosen].all() and (tokens.ids == ids)[~chosen].all()
    assert np.delete(chosen.mean(axis=0), 50).min() > 0.08
    shares = [np.mean((tokens.ids == each)[chosen]) for each in (BYTES.mask_id, ids)]
    assert shares == pytest.approx([0.8, 0.1], abs=0.02)
    assert (masked(Tokens(ids[7:9]), BYTES, np.arange(7, 9)).targets == targets[7:9]).all()
    assert (masked(Tokens(ids), BYTES, np.arange(400), seed=1).targets != targets).any()


def test_filling_equals_numpy(stored, capsys):
    folder, model, params = stored
    flags = "--text=a [MASK]é[MASK]", "--top=3", "--json", "--precision=float32"
    assert main(["fill", str(folder), *flags]) == 0
    logits = numpy_logits(model, params, [97, 32, 259, 195, 169, 259])[[2, 5], :257]
    for found, row in zip(json.loads(capsys.readouterr().out)["masks"], logits, strict=True):
        assert [each["token_id"] for each in found] == np.argsort(-row)[:3].tolist()
        assert found[0]["probability"] == pytest.approx(1 / np.exp(row - row.max()).sum(), rel=1e-3)


def test_embeddings_equal_numpy_whatever_they_are_packed_with(stored, tmp_path, capsys):
    folder, model, params = stored
    texts = ["a", "春风" * 5, "the cat sat", "x" * 32, "the dog"]
    path = write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    assert main(["embed", str(folder), f"--input={path}", "--precision=float32"]) == 0
    for text, line in zip(texts, capsys.readouterr().out.splitlines(), strict=True):
        mean = numpy_hidden(model, params, list(text.encode())).mean(axis=0)
        np.testing.assert_allclose(
            json.loads(line)["embedding"], mean / np.linalg.norm(mean), atol=1e-5
        )


def test_what_it_cannot_do_is_refused(stored, random_model):
    lm = quillax.LanguageModel(stored[0])
    for call, message in [
        (lambda: lm.generate("a"), "Generation needs .* has encoder"),
        (lambda: lm.fill("a"), r"no \[MASK\]"),
        (lambda: lm.embed(["a", ""]), "Text 2 has 0 tokens"),
        (lambda: random_model.fill("[MASK]"), "fill needs .* has decoder"),
    ]:
        with pytest.raises(quillax.InputError, match=message):
            call()


def test_it_learns_from_both_sides_and_validates_as_eval_does(tmp_path, text_file):
    settings = {"model": {"architecture": "encoder"}, "data": {"validation": text_file}}
    result = fit(tmp_path, text_file, train={"steps": 300, "batch_size": 16}, **settings)
    lm = quillax.load(tmp_path, "float32")
    assert lm.evaluate(text_file).loss == pytest.approx(result.val_loss, rel=1e-5)
    assert [lm.fill(f"on the [MASK]{rest} and then")[0][0].text for rest in ("og", "uickly")] == [
        "d",
        "q",
    ]
