import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quillax
from quillax.batch import PADDING, Batch, Tokens
from quillax.model import Cache, Kernels, Transformer, initial_params, parameter_count
from quillax.model.positions import Rotary
from tests.helpers import GPT2, random_params, toy_model
from tests.numpy_model import numpy_logits, rope, token_losses

VARIANTS = {
    "default": {},
    "grouped": {"kv_heads": 2, "rope_base": 50},
    "one key head, tied, no positions": {
        "kv_heads": 1,
        "tie_embeddings": True,
        "positions": "none",
    },
    "gpt2": GPT2,
    "windowed": {"window": 5, "head_dim": 6, "bias": "qkv", "embedding_norm": False},
    "alibi, post-norm": {"positions": "alibi", "heads": 6, "head_dim": 4, "norm_place": "post"},
    "relative, mixed": {
        "positions": "relative",
        "relative_distance": 3,
        "kv_heads": 2,
        "mlp": "relu2",
        "window": 7,
        "global_every": 2,
    },
    "sinusoidal": {"positions": "sinusoidal", "mlp": "relu", "tie_embeddings": True},
    "encoder": {"architecture": "encoder", "positions": "relative", "window": 9},
    "shifted, valued": {"key_shift": True, "value_embeddings": True, "bigrams": 101, "kv_heads": 2},
    "matched, gated": {"matches": True, "attention_gate": True, "kv_heads": 2, "window": 15},
    "adapted": {"lora_rank": 3, "lora_alpha": 1},
    "scanned": {"layers": 13, "width": 16, "heads": 2},
}
IDS = np.random.default_rng(0).integers(0, 259, (2, 24))
IDS[0] = np.random.default_rng(0).choice([0, 7, 258], 24, p=[0.6, 0.3, 0.1])  # Full of repeats.


def compiled(model):
    def run(params, tokens, cache=None):
        hidden, cache = model.forward(params, tokens, cache)
        return model.logits(params, hidden), cache

    return model.kernels.jit(run)


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_logits_equal_numpy(settings):
    model = toy_model(**settings)
    params = random_params(model)
    logits, _ = compiled(model)(params, Tokens(IDS))
    np.testing.assert_allclose(logits, [numpy_logits(model, params, row) for row in IDS], atol=5e-4)


def test_bfloat16_logits_are_close_to_numpy():
    model = toy_model(Kernels("bfloat16"), kv_heads=2)
    params = random_params(model)
    logits, _ = compiled(model)(params, Tokens(IDS))
    assert 1e-4 < np.abs(logits[0] - numpy_logits(model, params, IDS[0])).mean() < 0.02


def test_loss_equals_numpy():
    model = toy_model()
    params = random_params(model)
    total, count = jax.jit(model.loss)(params, Batch(Tokens(IDS[:, :-1]), IDS[:, 1:]))
    each = [token_losses(numpy_logits(model, params, row[:-1]), row[1:]) for row in IDS]
    assert (count, total) == (46, pytest.approx(np.sum(each), rel=1e-5))


def test_the_future_cannot_affect_the_past():
    model = toy_model(context=300, kv_heads=2)  # Long enough for several blocks of queries.
    params, run = random_params(model), compiled(model)
    ids = np.random.default_rng(1).integers(0, 258, (1, 300))
    before = run(params, Tokens(ids))[0][0]
    for position in 1, 127, 128, 299:
        after = run(params, Tokens(ids + (np.arange(300) == position)))[0][0]
        np.testing.assert_array_equal(after[:position], before[:position])
        assert (after[position:] != before[position:]).any(axis=1).all()


@pytest.mark.parametrize(
    "name",
    [
        "grouped",
        "gpt2",
        "windowed",
        "alibi, post-norm",
        "relative, mixed",
        "sinusoidal",
        "shifted, valued",
        "matched, gated",
    ],
)
def test_cached_decoding_equals_a_full_pass(name):
    model = toy_model(**VARIANTS[name])
    params, run = random_params(model), compiled(model)
    positions = np.tile(np.arange(24), (2, 1))
    # The cache starts out holding another sequence, as a reused slot does.
    _, cache = run(params, Tokens(IDS[::-1], positions), Cache.empty(model.config, 2, 32))

    padded = np.where(positions < 10, positions, PADDING)
    logits, cache = run(params, Tokens(IDS, padded), cache)
    pieces = [logits[:, :10]]
    for t in range(10, 24):
        logits, cache = run(params, Tokens(IDS[:, t : t + 1], positions[:, t : t + 1]), cache)
        pieces.append(logits)
    expected = [numpy_logits(model, params, row) for row in IDS]
    np.testing.assert_allclose(np.concatenate(pieces, axis=1), expected, atol=2e-4)


def test_packed_documents_do_not_see_each_other():
    model = toy_model(key_shift=True, bigrams=101, matches=True)
    params = random_params(model)
    positions, segments = np.r_[0:9, 0:15][None], np.repeat([1, 2], [9, 15])[None]
    logits, _ = compiled(model)(params, Tokens(IDS[:1], positions, segments))
    apart = [numpy_logits(model, params, ids) for ids in (IDS[0, :9], IDS[0, 9:])]
    np.testing.assert_allclose(logits[0], np.concatenate(apart), atol=2e-4)


@pytest.mark.parametrize(
    ("settings", "commutes"),
    [({}, True), ({"positions": "rope"}, False), ({"architecture": "decoder"}, False)],
)
def test_with_no_positions_and_no_causal_mask_order_is_nothing(settings, commutes):
    model = toy_model(**{"architecture": "encoder", "positions": "none"} | settings)
    order = np.random.default_rng(0).permutation(24)
    logits, _ = compiled(model)(random_params(model), Tokens(np.stack([IDS[0], IDS[0, order]])))
    assert np.allclose(logits[0][order], logits[1], atol=1e-4) == commutes


def test_only_distance_matters_to_rope_after_a_billion_tokens():
    model, positions = toy_model(), np.arange(24) + np.array([[0], [10**9]])
    logits, _ = compiled(model)(random_params(model), Tokens(IDS[[0, 0]], positions))
    np.testing.assert_allclose(logits[1], logits[0], atol=1e-4)


def test_rope_keeps_its_precision_far_along():
    model, positions = toy_model(width=128, heads=2), np.array([256, 257, 4095, 32767])
    x = jnp.tile(np.random.default_rng(0).normal(size=64), (4, 1)).astype(jnp.bfloat16)
    turned = Rotary(model.config).rotation(positions[None])(x[None, None])[0, 0]
    np.testing.assert_allclose(turned, rope(np.asarray(x, float), 1e4, positions), atol=1e-2)
    assert np.abs(turned[0] - turned[1]).max() > 0.1


def test_dropout_keeps_the_mean_and_needs_keys():
    model, ones = toy_model(dropout=0.25), jnp.ones((4, 32, 32))
    dropped = model.dropout(ones, jax.random.split(jax.random.key(0), 4), site=0)
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert dropped.mean() == pytest.approx(1, abs=0.04)
    other = model.dropout(ones, jax.random.split(jax.random.key(0), 4), site=1)
    for unrelated in other, *(np.roll(dropped, 1, axis) for axis in range(3)):
        assert abs(np.corrcoef(dropped.ravel(), unrelated.ravel())[0, 1]) < 0.06
    assert model.dropout(ones, None, site=0) is ones


def test_a_new_bfloat16_model_has_exactly_the_uniform_loss():
    model = toy_model(Kernels("bfloat16"), vocab_size=50_257)
    params = model.kernels.jit(lambda: initial_params(model, jax.random.key(0)))()
    batch = Batch(Tokens(IDS), IDS)
    (in_training, count), _ = jax.jit(jax.value_and_grad(model.loss, has_aux=True))(params, batch)
    in_evaluation, _ = jax.jit(model.loss)(params, batch)
    assert params["head"].shape == (50_304, 32)
    np.testing.assert_allclose([in_training / count, in_evaluation / count], 10.8249, atol=1e-4)


def test_gpt2_has_its_published_size():
    config = quillax.Config.from_preset("gpt2-124m").model
    assert parameter_count(Transformer(config, vocab_size=50_257)) == 124_439_808


def test_the_2017_base_model_has_the_size_of_torchs():
    """torch.nn.Transformer() has 44,140,544 parameters, and no embedding."""
    config = quillax.Config.from_preset("transformer-base").model
    assert parameter_count(Transformer(config, vocab_size=37_000)) == 44_140_544 + 37_000 * 512
