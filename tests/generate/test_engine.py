import collections
import itertools
import threading

import jax
import numpy as np
import pytest

import quillax
from quillax.generate import engine as engine_module
from quillax.generate.drafts import PromptLookup
from quillax.generate.job import Job
from quillax.generate.options import Sampling
from tests.helpers import random_run
from tests.numpy_model import numpy_logits

GREEDY = {"temperature": 0, "max_tokens": 10, "ignore_eos": True}
END, OPENING, CLOSING = 256, 257, 258


def prompt(length):
    return np.random.default_rng(length).integers(0, 256, length).tolist()


def without_cache(reference, ids, count, repetition=1.0, frequency=0.0, presence=0.0):
    made = []
    for _ in range(count):
        logits = reference(ids + made)[-1]
        for token in set(ids + made):
            logits[token] *= repetition if logits[token] < 0 else 1 / repetition
        for token, times in collections.Counter(made).items():
            logits[token] -= frequency * times + presence
        logits[OPENING] = -np.inf
        made.append(int(logits.argmax()))
    return made


@pytest.fixture
def calls(random_model, monkeypatch):
    """Each chunk's count of real tokens, and each decoding call's width."""
    programs, seen = random_model.engine.programs, {"read": [], "widths": []}
    prefill, decode = programs.prefill, programs.decode

    def counting_prefill(cache, chunk, targets):
        seen["read"].append(int((chunk.positions >= 0).sum()))
        return prefill(cache, chunk, targets)

    def counting_decode(*arguments, tokens_per_step):
        seen["widths"].append(tokens_per_step)
        return decode(*arguments, tokens_per_step=tokens_per_step)

    monkeypatch.setattr(programs, "prefill", counting_prefill)
    monkeypatch.setattr(programs, "decode", counting_decode)
    return seen


@pytest.mark.parametrize("penalties", [(1, 0, 0), (1.7, 0, 0), (0.6, 0.8, -0.5)])
def test_greedy_output_equals_a_full_pass_alone_or_in_a_batch(random_model, penalties):
    names = "repetition_penalty", "frequency_penalty", "presence_penalty"
    options = GREEDY | dict(zip(names, penalties, strict=True))
    prompts = [prompt(length) for length in (1, 5, 31, 18)]
    expected = [without_cache(random_model.reference, ids, 10, *penalties) for ids in prompts]
    assert [each.token_ids for each in random_model.generate(prompts, **options)] == expected
    assert [random_model.generate([ids], **options)[0].token_ids for ids in prompts] == expected


def test_rows_are_reused_and_a_seed_gives_one_sample_in_any_company(random_model):
    requests = [
        (
            prompt(1 + n % 17),
            Sampling(
                seed=n % 5,
                max_tokens=n % 13,
                top_k=n % 3 * 20,
                n=1 + n % 2,
                repetition_penalty=1 + n % 4 / 2,
                stop=["a"] * (n % 7 == 0),
            ),
        )
        for n in range(70)
    ]
    alone = [each for request in requests for each in random_model.complete([request])]
    assert list(random_model.complete(requests)) == alone


def test_samples_differ_by_seed_and_index(random_model):
    made = [
        each
        for seed in (1, 2, None, None)
        for each in random_model.generate("a", seed=seed, n=2, **GREEDY | {"temperature": 1})
    ]
    assert len({tuple(each.token_ids) for each in made}) == 8


def test_the_cache_grows_and_shrinks_with_what_is_in_use(tmp_path):
    model, params = random_run(tmp_path, context=600, layers=1, heads=2, width=16)
    lm = quillax.load(tmp_path, "float32")
    prompts = [prompt(530), prompt(250), prompt(3)]
    for ids, made in zip(prompts, lm.generate(prompts, **GREEDY), strict=True):
        logits = numpy_logits(model, params, ids + made.token_ids)[len(ids) - 1 : -1, :257]
        assert made.token_ids == logits.argmax(axis=1).tolist()
    sizes = []
    for ids in prompts:
        lm.generate([ids], **GREEDY)
        sizes.append(lm.engine._batch.cache.positions.shape)
    assert sizes == [(1, 600), (1, 512), (1, 256)]


def test_the_context_ends_a_completion_and_refuses_a_longer_prompt(random_model):
    near, full = random_model.generate([prompt(62), prompt(64)], **GREEDY)
    assert near.token_ids == without_cache(random_model.reference, prompt(62), 2)
    assert (near.finish_reason, full.finish_reason, full.token_ids) == ("length", "length", [])
    with pytest.raises(quillax.InputError, match=r"65 tokens.*context is 64"):
        random_model.generate([prompt(65)])


def test_each_end_token_stops_and_other_markers_never_appear(random_model):
    options = {"temperature": 9, "seed": 0, "n": 64}
    free, stopped = (random_model.generate("", ignore_eos=b, **options) for b in (True, False))
    assert {token for each in free for token in each.token_ids if token >= END} == {END, CLOSING}
    for whole, cut in zip(free, stopped, strict=True):
        kept = list(itertools.takewhile(lambda token: token < END, whole.token_ids))
        assert cut.token_ids == kept
        assert cut.finish_reason == ("length" if kept == whole.token_ids else "stop")


def test_a_cached_beginning_is_not_read_again(random_model, calls):
    first = random_model.generate([prompt(40)], n=4, seed=0, **GREEDY)
    assert sum(calls["read"]) == 39
    turn = prompt(40) + first[0].token_ids + [7, 8, 9]
    second = random_model.generate([turn], **GREEDY)[0]
    assert sum(calls["read"]) == 39 + 3
    assert second.token_ids == without_cache(random_model.reference, turn, 10)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "repetition_penalty": 0.3},
        {"seed": 1, "repetition_penalty": 0.3, "frequency_penalty": 0.1, "top_k": 2, "logprobs": 1},
    ],
)
def test_guessing_ahead_changes_no_token(random_model, calls, monkeypatch, options):
    options = options | {"ignore_eos": True, "max_tokens": 59}
    plain = random_model.generate([[1, 2]], no_speculation=True, **options)[0]
    assert set(calls["widths"]) == {1}
    assert random_model.generate([[1, 2]], **options)[0].token_ids == plain.token_ids

    def partly_right(_, history):
        guesses = np.resize(np.array(plain.token_ids[len(history) - 2 :]), 7)
        guesses[len(history) % 9 :] ^= 1
        return guesses

    monkeypatch.setattr(PromptLookup, "draft", partly_right)
    calls["widths"].clear()
    guessed = random_model.generate([[1, 2]], **options)[0]
    assert guessed.token_ids == plain.token_ids
    assert calls["widths"].count(8) > 3
    assert len(calls["widths"]) < 25
    for ours, theirs in zip(guessed.logprobs or [], plain.logprobs or [], strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_a_guess_is_what_followed_the_longest_match():
    def guesses(text):
        found = PromptLookup().draft(np.frombuffer(text.encode(), np.uint8))
        return found if found is None else found.tobytes().decode()

    assert guesses("the cat sat down, a cat ran off, the cat") == " sat do"
    assert guesses("abcabcabc") == "abcabca"
    assert guesses("abxyab") is guesses("a") is None


def test_log_probabilities_are_the_models_own(random_model):
    ids = prompt(6)
    made = random_model.generate([ids], logprobs=3, temperature=2, seed=0, max_tokens=5)[0]
    logits = random_model.reference(ids + made.token_ids)[5:-1]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert [each.token_id for each in made.logprobs] == made.token_ids
    for each, row in zip(made.logprobs, expected, strict=True):
        assert each.logprob == pytest.approx(row[each.token_id], abs=1e-4)
        assert each.top == [(id, pytest.approx(row[id], abs=1e-4)) for id in np.argsort(-row)[:3]]


def test_an_endless_source_of_prompts_is_read_as_needed(random_model):
    source = itertools.count()
    results = random_model.completions((f"{number}" for number in source), max_tokens=2)
    assert len(list(itertools.islice(results, 5))) == 5
    assert next(source) <= 5 + engine_module.MAX_OPEN_JOBS
    results.close()
    random_model.engine.step()
    assert not (random_model.engine.waiting or random_model.engine.running)


def test_memory_limits_how_many_run_at_once(random_model, monkeypatch):
    expected = random_model.generate("a", n=9, seed=0)
    monkeypatch.setattr(random_model.engine.programs.caches, "max_cached_tokens", 4 * 64)
    sizes = set()
    for made, wanted in zip(random_model.completions("a", n=9, seed=0), expected, strict=True):
        sizes.add(len(random_model.engine._batch.rows))
        assert made == wanted
    assert max(sizes) == 4


def test_an_interrupted_step_loses_no_other_job(random_model, monkeypatch):
    engine, sampling = random_model.engine, Sampling(seed=3, max_tokens=30, ignore_eos=True)
    expected = next(random_model.complete([([5, 6], sampling)]))
    engine.waiting.append(
        job := Job(
            random_model.tokenizer, random_model.config.model, [5, 6], sampling, 0, [].append
        )
    )
    engine.step()
    decode = engine.programs.decode

    def interrupted(*arguments, **options):
        decode(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.programs, "decode", interrupted)
        random_model.generate("other")
    while not job.is_over:
        engine.step()
    assert job.completion() == expected


def test_threads_can_share_a_model(random_model):
    results = {}

    def work(seed):
        results[seed] = "".join(random_model.stream("a", seed=seed))

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == {seed: random_model.generate("a", seed=seed)[0].text for seed in range(4)}


@pytest.mark.parametrize(("precision", "rounding"), [("float32", 1e-4), ("int8", 0.05)])
@pytest.mark.slow
def test_a_model_split_over_devices_gives_the_same_odds(random_model, precision, rounding):
    whole, split = (quillax.load(random_model.folder, precision, tensor) for tensor in (1, 2))
    prompts = [prompt(3), prompt(12)]
    # Rounding may break a near tie either way, so both are asked about the split model's tokens.
    for ids, made in zip(prompts, split.generate(prompts, **GREEDY, logprobs=1), strict=True):
        for count, token in enumerate(made.logprobs):
            options = GREEDY | {"max_tokens": 1, "logprobs": 5}
            (expected,) = whole.generate([ids + made.token_ids[:count]], **options)[0].logprobs
            assert token.logprob == pytest.approx(dict(expected.top)[token.token_id], abs=rounding)
            assert token.logprob == pytest.approx(expected.logprob, abs=rounding)
    keys = split.engine._batch.cache.layers[0].keys
    assert keys.addressable_shards[0].data.shape[1] == keys.shape[1] // 2
    up = split.params["blocks"][0]["mlp"]["up"]
    assert getattr(up, "values", up).addressable_shards[0].data.shape == (32, 32)


def test_new_lengths_and_settings_compile_nothing(random_model, compilations):
    jax.clear_caches()
    model = quillax.load(random_model.folder)
    model.generate("x" * 5, max_tokens=1), model.generate("w" * 60, max_tokens=1)
    assert any("decode" in message for message in compilations())
    for n in range(30):
        options = {"temperature": n % 3 / 2, "top_k": n % 4, "top_p": 1 / (1 + n % 2), "seed": n}
        options |= {"repetition_penalty": 1 + n % 2, "logprobs": n % 3 or None, "stop": "ab"}
        model.generate(
            "y" * 2 * n, max_tokens=1 + n, min_p=n / 99, ignore_eos=n % 2 == 0, **options
        )
        list(model.stream("z" * n, **options))
    assert compilations() == []
