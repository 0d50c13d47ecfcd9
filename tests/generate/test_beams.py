import functools
import itertools

import numpy as np
import pytest

import quillax
from quillax.generate.programs import Vocabulary

LETTERS, END = [97, 98, 99], 256


@pytest.fixture
def four_tokens(random_model, monkeypatch):
    allowed = np.isin(np.arange(259), [*LETTERS, END])
    programs = random_model.engine.programs
    monkeypatch.setattr(programs, "vocabulary", Vocabulary(allowed, programs.vocabulary.is_end))
    return random_model


@pytest.mark.parametrize("length", [2, 25])
def test_a_wide_search_equals_brute_force(four_tokens, length):
    prompt = np.random.default_rng(length).integers(0, 256, length).tolist()

    @functools.cache
    def logprob(ids):
        if not ids:
            return 0
        logits = four_tokens.reference([*prompt, *ids[:-1]])[-1]
        return logprob(ids[:-1]) + logits[ids[-1]] - np.log(np.exp(logits).sum())

    sequences = [(*start, END) for n in range(3) for start in itertools.product(LETTERS, repeat=n)]
    sequences += itertools.product(LETTERS, repeat=3)
    for penalty in 0, 1, 2:
        scores = {ids: logprob(ids) / len(ids) ** penalty for ids in sequences}
        found = four_tokens.generate([prompt], beams=64, n=3, max_tokens=3, length_penalty=penalty)
        for each, ids in zip(found, sorted(scores, key=scores.get, reverse=True), strict=False):
            assert each.token_ids == [token for token in ids if token != END]
            assert each.finish_reason == ("stop" if END in ids else "length")
            assert each.score == pytest.approx(scores[ids], abs=1e-4)
        assert len(found) == 3


def test_one_beam_is_greedy(random_model):
    greedy = random_model.generate("abc", temperature=0, max_tokens=20)[0]
    assert (
        random_model.generate("abc", beams=1, length_penalty=0, max_tokens=20)[0].text
        == greedy.text
    )
    assert random_model.generate("abc", beams=1, max_tokens=0)[0].token_ids == []


def test_a_stop_ends_a_beam(four_tokens):
    found = four_tokens.generate("x", beams=64, n=20, max_tokens=3, stop="b")
    assert not any("b" in each.text for each in found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 2, "top_k": 5}, "top-k is for sampling"),
        ({"beams": 2, "n": 3}, "cannot exceed beams"),
        ({"length_penalty": 2}, "Give beams"),
        ({"repetition_penalty": 0}, "repetition-penalty cannot"),
        ({"temperature": float("nan")}, "temperature cannot"),
        ({"stop": ""}, "stop cannot"),
    ],
)
def test_settings_that_make_no_sense_are_refused(random_model, options, message):
    with pytest.raises(quillax.InputError, match=message):
        random_model.generate("a", **options)
