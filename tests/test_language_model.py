import shutil

import numpy as np
import pytest

import quillax
from tests.helpers import chat, random_run, saved_state, toy_config
from tests.numpy_model import numpy_logits

POEM = "春眠不觉晓🙂处处闻啼鸟🐦"


@pytest.fixture(scope="module")
def model(trained_run):
    return quillax.load(trained_run[0], precision="float32")


def test_logits_are_those_of_the_saved_weights(model, trained_run):
    ids = model.tokenizer.encode("the cat sat on the ")
    expected = numpy_logits(model.model, saved_state(trained_run[0])["params"], ids)
    assert model.logits(ids).shape == (19, 259)
    np.testing.assert_allclose(model.logits(ids), expected, atol=1e-4)
    assert model.logits([]).shape == (0, 259)
    rounded = quillax.load(trained_run[0], precision="bfloat16")
    assert 0 < np.abs(rounded.logits(ids) - expected).mean() < 0.03
    assert rounded.generate("the ca", temperature=0, max_tokens=1)[0].text in "tf"


@pytest.mark.parametrize("ids", [[259], [-1], [1.5], [[1]], [0] * 33])
def test_bad_ids_are_refused(model, ids):
    with pytest.raises(quillax.InputError):
        model.logits(ids)


def test_completions_keep_the_order_of_their_prompts(model):
    prompts = ["the " * 6, "", "a dog"]
    together = model.generate(prompts, n=2, seed=1)
    assert together == [each for prompt in prompts for each in model.generate(prompt, n=2, seed=1)]
    assert all(each.text == model.tokenizer.decode(each.token_ids) for each in together)


def test_streams_can_interleave(model):
    pairs = list(zip(model.stream("a", seed=1), model.stream("the", seed=2), strict=False))
    assert len(pairs) > 3
    assert model.generate("the", seed=2)[0].text.startswith("".join(second for _, second in pairs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"top_p": 0}, "top-p"),
        ({"n": 0}, "n cannot"),
    ],
)
def test_bad_options_are_refused_by_name(model, options, message):
    with pytest.raises(quillax.InputError, match=message):
        model.stream("a", **options)


@pytest.mark.parametrize(
    "merged", [[], ["春".encode()[1:], b"\xe5\xa4", "🙂".encode()[:2]]], ids=["bytes", "bpe"]
)
def test_a_stream_never_splits_a_character(tmp_path, merged):
    tokens = [bytes([value]) for value in range(256)] + merged
    quillax.Tokenizer.from_tokens("toy", tokens).save(tmp_path / "toy.json")
    (tmp_path / "poem.txt").write_text(POEM * 100, encoding="utf-8")
    settings = {"data": {"tokenizer": tmp_path / "toy.json"}, "train": {"steps": 60}}
    quillax.Trainer(toy_config(tmp_path / "poem.txt", **settings), tmp_path / "run").fit()

    # A run needs nothing outside its own folder.
    shutil.move(tmp_path / "run", tmp_path / "moved")
    (tmp_path / "poem.txt").unlink(), (tmp_path / "toy.json").unlink()
    model = quillax.load(tmp_path / "moved")
    for limit in range(1, 26):
        pieces = list(model.stream("春眠", temperature=0, max_tokens=limit))
        assert "".join(pieces) == model.generate("春眠", temperature=0, max_tokens=limit)[0].text
        assert POEM[2:].startswith("".join(pieces).removesuffix("\ufffd"))
    assert len(pieces) > 3


def test_a_chat_passes_its_variables_to_the_template(tmp_path):
    template = "{{ tone }}{% for m in messages %}{{ m.content }}{% endfor %}"
    random_run(
        tmp_path, quillax.load_tokenizer("bytes").used_with(chat_template=template), layers=1
    )
    lm, given = quillax.load(tmp_path, "float32"), {"chat_template_kwargs": {"tone": "dry "}}
    options = {"temperature": 0, "max_tokens": 8}
    assert lm.chat_ids(chat("q"), **given) == list(b"dry q")
    (expected,) = lm.generate("dry q", **options)
    assert lm.chat(chat("q"), **given, **options)[0].token_ids == expected.token_ids
    assert "".join(lm.stream(chat("q"), **given, **options)) == expected.text
