"""A fully windowed model, far past its context and the end of its cache."""

from dataclasses import replace

import numpy as np
import pytest

import quillax
from tests.generate.test_engine import prompt
from tests.helpers import random_run
from tests.numpy_model import numpy_logits, token_losses

WINDOW, CONTEXT, SLOTS = 6, 32, 384
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rolling") / "run"
    model, params = random_run(
        folder, window=WINDOW, context=CONTEXT, key_shift=True, bigrams=101, matches=True
    )
    loaded = quillax.load(folder, "float32")
    loaded.reference = lambda ids: numpy_logits(model, params, ids)
    return loaded


def assert_greedy(lm, ids, made, repetition=1.0):
    for at, logits in enumerate(lm.reference(ids + made[:-1])[len(ids) - 1 :], len(ids)):
        for token in set((ids + made)[max(0, at - CONTEXT) : at]):
            logits[token] *= repetition if logits[token] < 0 else 1 / repetition
        assert logits[made[at - len(ids)]] > logits[:257].max() - 1e-3, at


@pytest.mark.parametrize("repetition", [1, 1.5])
@pytest.mark.slow
def test_it_generates_without_limit_in_a_cache_of_one_size(lm, repetition):
    prompts = [prompt(700), prompt(3)]
    for some in prompts, prompts[1:]:  # Alone, it also guesses ahead.
        made = lm.generate(some, max_tokens=500, repetition_penalty=repetition, **GREEDY)
        assert lm.engine._batch.cache_length == SLOTS
        for ids, completion in zip(some, made, strict=True):
            assert len(completion.token_ids) == 500
            assert_greedy(lm, ids, completion.token_ids, repetition)


def test_a_beginning_that_was_written_over_is_read_again(lm):
    first = prompt(300)
    whole = first + lm.generate([first], max_tokens=500, **GREEDY)[0].token_ids
    for ids in [*whole[:-20], 5], [*first, 5]:
        assert_greedy(lm, ids, lm.generate([ids], max_tokens=5, **GREEDY)[0].token_ids)


def test_beams_roll_too(lm):
    ids = prompt(370)
    made = lm.generate([ids], beams=1, length_penalty=0, max_tokens=30, ignore_eos=True)
    assert_greedy(lm, ids, made[0].token_ids)


@pytest.mark.parametrize("settings", [{"global_every": 2}, {"positions": "sinusoidal"}])
def test_other_windowed_models_keep_to_their_context(tmp_path, settings):
    random_run(tmp_path, window=WINDOW, context=CONTEXT, **settings)
    with pytest.raises(quillax.InputError, match=r"33 tokens.*context is 32"):
        quillax.LanguageModel(tmp_path).generate([prompt(33)])


@pytest.mark.parametrize("window", [WINDOW, None])
def test_carried_scoring_equals_one_pass_over_each_document(tmp_path, window):
    model, params = random_run(tmp_path / "run", window=window, positions="alibi", context=CONTEXT)
    (tmp_path / "text").mkdir()
    documents = [[65 + n % 50 for n in prompt(length)] for length in (600, 3, 170)]
    for number, ids in enumerate(documents):
        (tmp_path / "text" / f"{number}.txt").write_bytes(bytes(ids))
    score = quillax.load(tmp_path / "run", "float32").evaluate(tmp_path / "text", carry=True)

    windowed = model.clone(config=replace(model.config, window=window or CONTEXT))
    each = [
        token_losses(numpy_logits(windowed, params, [256, *ids[:-1]]), ids) for ids in documents
    ]
    assert (score.tokens, score.loss) == (773, pytest.approx(np.concatenate(each).mean(), rel=1e-5))


def test_absolute_positions_refuse_what_they_cannot_do(tmp_path, text_file):
    random_run(tmp_path, positions="learned")
    lm = quillax.LanguageModel(tmp_path)
    with pytest.raises(quillax.InputError, match="each of its 32 positions"):
        lm.evaluate(text_file, context=33)
    with pytest.raises(quillax.InputError, match="these are learned"):
        lm.evaluate(text_file, carry=True)
