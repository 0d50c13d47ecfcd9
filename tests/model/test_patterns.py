"""Layers that differ: their weights, the scan over a period, and fixed-size state."""

import jax
import numpy as np
import pytest

import quillax
from quillax import sharding
from quillax.batch import PADDING, Batch, Tokens
from quillax.model import Cache, Kernels, flops_per_token, initial_params
from quillax.model.stack import is_scanned
from quillax.model.weights import map_weights
from tests.helpers import assert_trees_close, random_params, random_run, toy_model
from tests.model.test_flops import LENGTH, compilers_count
from tests.model.test_transformer import IDS, compiled
from tests.numpy_model import numpy_logits, token_losses

HYBRID = {"pattern": ("convolution", "window", "convolution", "attention"), "window": 5}
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


class Unrolled(Kernels):
    max_unrolled_layers = 100


class Scanned(Kernels):
    max_unrolled_layers = 1


@pytest.mark.parametrize(
    "settings",
    [
        HYBRID | {"layers": 9, "bias": "all", "norm": "layer", "convolution_size": 4},
        {"pattern": ("convolution",), "layers": 2, "norm_place": "post", "convolution_size": 1},
        {"window": 5, "global_every": 3, "layers": 8},
    ],
    ids=["hybrid", "convolutions", "global-every"],
)
def test_a_scan_over_the_period_equals_numpy(settings):
    model = toy_model(Scanned(), **settings)
    params = random_params(model)
    assert is_scanned(model.config, model.kernels)
    logits, _ = compiled(model)(params, Tokens(IDS))
    np.testing.assert_allclose(logits, [numpy_logits(model, params, row) for row in IDS], atol=1e-3)


@pytest.mark.slow
def test_scanning_changes_no_gradient_or_dropout_mask():
    settings = {"pattern": ("convolution", "attention"), "layers": 5, "dropout": 0.2}
    params, keys = random_params(toy_model(**settings)), jax.random.split(jax.random.key(0), 2)

    def gradients(model):
        batch = Batch(Tokens(IDS), IDS[::-1])
        return jax.jit(jax.grad(lambda params: model.loss(params, batch, keys)[0]))(params)

    scanned = toy_model(Scanned(), **settings).clone(remat="products")
    assert_trees_close(gradients(scanned), gradients(toy_model(Unrolled(), **settings)), 1e-4)


def test_each_part_is_stacked_over_the_layers_that_have_it():
    model = toy_model(**HYBRID, layers=5)
    blocks = jax.jit(lambda: initial_params(model, jax.random.key(0)))()["blocks"]
    assert {name: len(jax.tree.leaves(tree)[0]) for name, tree in blocks.items()} == {
        "attention": 2,
        "attention_norm": 2,
        "convolution": 3,
        "convolution_norm": 3,
        "mlp": 5,
        "mlp_norm": 5,
    }
    assert len(np.unique(blocks["convolution"]["filter"][:, 0, 0])) == 3


def test_a_window_pattern_has_the_weights_of_global_every():
    pattern = toy_model(pattern=("window", "attention"), window=5)
    every = toy_model(global_every=2, window=5)
    assert pattern.config.layer_specs == every.config.layer_specs
    assert map_weights(lambda w: w, pattern) == map_weights(lambda w: w, every)


def test_state_follows_packing_padding_and_reused_rows():
    model = toy_model(**HYBRID, layers=4, convolution_size=4)
    params, run = random_params(model), compiled(model)
    lengths = [9, 1, 2, 12]
    positions, segments = np.concatenate([range(n) for n in lengths]), np.repeat(range(4), lengths)
    logits, _ = run(params, Tokens(IDS[1:], positions[None], segments[None]))
    apart = [numpy_logits(model, params, ids) for ids in np.split(IDS[1], np.cumsum(lengths)[:-1])]
    np.testing.assert_allclose(logits[0], np.concatenate(apart), atol=3e-4)

    # Each row takes its own random number of tokens a call, which may be none.
    rng, columns, done = np.random.default_rng(0), np.arange(5), np.zeros((2, 1), int)
    cache = Cache.empty(model.config, 2, 32)
    _, cache = run(params, Tokens(IDS[::-1, :5], np.tile(columns, (2, 1))), cache)
    expected = np.array([numpy_logits(model, params, row) for row in IDS])
    while done.min() < 24:
        counts = np.minimum(rng.integers(0, 6, (2, 1)), 24 - done)
        is_real = columns < counts
        positions = np.where(is_real, done + columns, PADDING)
        logits, cache = run(params, Tokens(np.take_along_axis(IDS, positions, 1), positions), cache)
        wanted = np.take_along_axis(expected, positions[..., None], 1)
        np.testing.assert_allclose(np.asarray(logits)[is_real], wanted[is_real], atol=3e-4)
        done += counts


def test_a_convolution_counts_the_compilers_flops():
    model = toy_model(width=512, context=LENGTH, vocab_size=2048, pattern=("convolution",))
    assert 0.985 < flops_per_token(model) / compilers_count(model) <= 1


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model, params = random_run(folder, pattern=("convolution", "attention"), context=300)
    return quillax.load(folder, "float32"), lambda ids: numpy_logits(model, params, ids)


def assert_greedy(reference, ids, made):
    logits = reference(ids + made.token_ids)[len(ids) - 1 : -1]
    logits[:, 257] = -np.inf  # Never generated.
    assert made.token_ids == logits.argmax(axis=1).tolist()


@pytest.mark.slow
def test_the_engine_never_rewinds_a_fixed_state(hybrid):
    lm, reference = hybrid
    rng = np.random.default_rng(0)
    start, repeats = rng.integers(0, 256, 20).tolist(), rng.choice([5, 6], 90).tolist()
    # Shared prefixes, repeats that invite speculation, one token, and a cache that has to grow.
    prompts = [start, [*start[:12], 9], start, repeats, [7], rng.integers(0, 256, 250).tolist()]
    for ids in prompts:
        assert_greedy(reference, ids, lm.generate([ids], **GREEDY)[0])
    for ids, made in zip(prompts, lm.generate(prompts, **GREEDY), strict=True):
        assert_greedy(reference, ids, made)


@pytest.mark.slow
def test_beams_carry_their_parents_state(hybrid):
    lm, reference = hybrid
    prompts = [[3, 1, 4, 1, 5], [9]]
    made = lm.generate(prompts, beams=3, n=3, max_tokens=6, ignore_eos=True)
    for ids, beam in zip(np.repeat(np.array(prompts, object), 3), made, strict=True):
        losses = token_losses(reference(ids + beam.token_ids)[len(ids) - 1 : -1], beam.token_ids)
        assert beam.score == pytest.approx(-losses.mean(), abs=1e-4)


def test_endings_of_one_beginning_each_continue_its_state(hybrid):
    lm, reference = hybrid
    beginning, endings = [3, 1, 4, 1, 5], [[9, 2, 6], [5, 3, 5, 8], [7]]
    found = lm.likelihoods([(beginning, ending) for ending in endings])
    for ending, each in zip(endings, found, strict=True):
        losses = token_losses(reference(beginning + ending)[4:-1], ending)
        assert each.log_probability == pytest.approx(-losses.sum(), abs=1e-3)


def test_carried_scoring_resets_the_state_between_documents(hybrid, tmp_path):
    lm, reference = hybrid
    # One document begins exactly where a segment of 256 tokens does, and others span two.
    lengths = 1, 252, 256, 280
    documents = [np.random.default_rng(n).integers(65, 115, n).tolist() for n in lengths]
    for number, ids in enumerate(documents):
        (tmp_path / f"{number}.txt").write_bytes(bytes(ids))
    each = [token_losses(reference([256, *ids[:-1]]), ids) for ids in documents]
    loss = lm.evaluate(tmp_path, carry=True).loss
    assert loss == pytest.approx(np.concatenate(each).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pattern": ["convolutoin"]}, "Did you mean convolution"),
        ({"pattern": ["window"]}, "Give their size"),
        ({"pattern": ["attention"], "window": 4}, "has none"),
        ({"pattern": ["window"], "window": 4, "global_every": 2}, "not both"),
        ({"pattern": ["attention"] * 5}, "5 mixers"),
        ({"pattern": ["convolution"], "architecture": "encoder"}, "needs model.architecture"),
        ({"pattern": ["convolution"], "block": "a:B"}, "stock block"),
        ({"feed_forward": "experts"}, "my_package:Experts"),
    ],
)
def test_a_pattern_that_cannot_mean_what_it_says_is_refused(settings, message):
    with pytest.raises(quillax.InputError, match=message):
        quillax.ModelConfig(**settings)


@pytest.mark.slow
def test_a_convolution_shards_in_training_and_decoding(tmp_path):
    settings = {"pattern": ("convolution", "attention"), "lora_rank": 2, "bias": "all"}
    params = random_params(toy_model(**settings))
    positions, segments = np.r_[0:11, 0:13], np.repeat([1, 2], [11, 13])
    batch = Batch(Tokens(IDS, np.tile(positions, (2, 1)), np.tile(segments, (2, 1))), IDS)

    def gradients(kernels):
        model = toy_model(kernels, **settings)
        found, _ = jax.jit(jax.grad(model.loss, has_aux=True))(params, batch)
        return found["blocks"]["convolution"]

    split = Kernels(mesh=sharding.make_mesh((1, 2, 2, 2)))
    assert_trees_close(gradients(split), gradients(Kernels()), 1e-4)

    model, params = random_run(tmp_path, pattern=settings["pattern"])
    (made,) = quillax.load(tmp_path, "float32", tensor=2).generate([[3, 1, 4]], **GREEDY)
    assert_greedy(lambda ids: numpy_logits(model, params, ids), [3, 1, 4], made)


def test_a_convolution_runs_on_bfloat16_activations():
    model = toy_model(Kernels("bfloat16", activations="bfloat16"), pattern=("convolution",))
    params = random_params(model)
    logits, _ = compiled(model)(params, Tokens(IDS))
    assert 1e-4 < np.abs(logits[0] - numpy_logits(model, params, IDS[0])).mean() < 0.05
