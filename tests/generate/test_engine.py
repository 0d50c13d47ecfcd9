import jax
import numpy as np
import pytest

import quillax
from quillax.generate.engine import Engine, Request
from quillax.generate.options import Sampling
from tests.helpers import random_params, toy_model
from tests.numpy_model import numpy_logits

BYTES = quillax.load_tokenizer("bytes")
GREEDY = Sampling(temperature=0, max_tokens=10, ignore_eos=True)


class Generator:
    def __init__(self, **settings):
        self.model = toy_model(kv_heads=2, **settings)
        self.params = jax.device_put(random_params(self.model), jax.devices()[0])
        self.engine = Engine(self.model, BYTES)

    def __call__(self, *requests, **options):
        made, reasons = [[] for _ in requests], [None] * len(requests)
        for number, tokens, reason in self.engine.run(self.params, requests, **options):
            assert reasons[number] is None
            made[number], reasons[number] = made[number] + tokens, reason
        return list(zip(made, reasons, strict=True))

    def without_cache(self, prompt, count):
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(numpy_logits(self.model, self.params, ids)[-1, :257].argmax()))
        return ids[len(prompt) :]


@pytest.fixture(scope="module")
def generate():
    return Generator()


def prompt(length):
    return np.random.default_rng(length).integers(0, 256, length).tolist()


def test_greedy_output_equals_a_full_pass_alone_or_in_a_batch(generate):
    requests = [Request(prompt(length), GREEDY) for length in (1, 5, 31, 18)]
    expected = [
        (generate.without_cache(each.prompt, min(10, 32 - len(each.prompt))), "length")
        for each in requests
    ]
    assert generate(*requests) == expected
    assert [generate(each, burst=3)[0] for each in requests] == expected


def test_slots_are_reused_and_a_seed_gives_one_sample_in_any_company(generate):
    requests = [
        Request(
            prompt(1 + n % 17), Sampling(seed=n % 5, max_tokens=n % 13, top_k=n % 3 * 20), n % 2
        )
        for n in range(70)
    ]
    assert generate(*requests) == [generate(each)[0] for each in requests]


def test_samples_differ_by_seed_and_index(generate):
    seeds = [(1, 0), (2, 0), (1, 1), (None, 0), (None, 0)]
    made = [generate(Request([1], Sampling(seed=seed, ignore_eos=True), n))[0] for seed, n in seeds]
    assert len({tuple(tokens) for tokens, _ in made}) == 5


def test_a_prompt_of_several_chunks():
    generate = Generator(context=600, layers=1)
    assert generate(Request(prompt(530), GREEDY))[0][0][:3] == generate.without_cache(
        prompt(530), 3
    )


def test_the_context_ends_a_completion_and_refuses_a_longer_prompt(generate):
    assert generate(Request(prompt(30), GREEDY)) == [
        (generate.without_cache(prompt(30), 2), "length")
    ]
    assert generate(Request(prompt(32), GREEDY)) == [([], "length")]
    with pytest.raises(quillax.InputError, match=r"33 tokens.*context is 32"):
        generate(Request(prompt(33), GREEDY))


def test_end_of_text_stops_and_other_markers_never_appear(generate):
    def made(**options):
        return generate(
            *(Request([], Sampling(temperature=9, seed=0, **options), n) for n in range(96))
        )

    free, stopped = made(ignore_eos=True), made()
    assert max(token for tokens, _ in free for token in tokens) == BYTES.end_of_text
    for (tokens, _), result in zip(free, stopped, strict=True):
        ends = BYTES.end_of_text in tokens
        assert result == ((tokens[: tokens.index(256)], "stop") if ends else (tokens, "length"))


def test_new_lengths_and_settings_compile_nothing(trained_run, compilations):
    model = quillax.load(trained_run[0])
    model.generate("x" * 5), model.generate("x" * 25)
    assert any("decode" in message for message in compilations())
    for n in range(30):
        options = {"temperature": n % 3 / 2, "top_k": n % 4, "top_p": 1 / (1 + n % 2), "seed": n}
        model.generate("y" * n, max_tokens=1 + n, min_p=n / 99, ignore_eos=n % 2 == 0, **options)
        list(model.stream("z" * n, **options))
    assert compilations() == []
