import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from quillax.generate.sampling import Penalties, SamplingParameters, penalised, sample, truncated


def rule(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    settings = (np.full(rows, value) for value in (temperature, top_k, top_p, min_p))
    return SamplingParameters(*settings, key=np.ones((rows, 2), np.uint32))


def by_sorting(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits)[: top_k or None]
    probabilities = np.exp((logits[order] - logits.max()) / temperature)
    probabilities /= probabilities.sum()
    before = np.cumsum(probabilities) - probabilities
    kept = ((before < top_p) | (top_p == 1)) & (probabilities >= min_p * probabilities[0])
    result = np.zeros(len(logits))
    result[order[kept]] = probabilities[kept] / probabilities[kept].sum()
    return result


compiled = jax.jit(lambda logits, rule: jax.nn.softmax(truncated(logits, rule)))


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 4.0]),
    top_k=st.integers(0, 60),
    top_p=st.sampled_from([1e-9, 0.3, 0.8, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 0.1, 1.0]),
)
def test_truncation_equals_sorting(seed, **settings):
    logits = 2 * np.random.default_rng(seed).normal(size=50)
    actual, expected = (
        compiled(logits[None], rule(1, **settings))[0],
        by_sorting(logits, **settings),
    )
    np.testing.assert_array_equal(actual > 0, expected > 0)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_draws_follow_the_distribution():
    logits, draws = np.array([1.0, -np.inf, 2.0, 0.0, -3.0]), 20_000
    tokens = jax.jit(sample)(np.tile(logits, (draws, 1)), rule(draws, 2.0, 3), np.arange(draws))
    shares = np.bincount(tokens, minlength=5) / draws
    np.testing.assert_allclose(shares, by_sorting(logits, 2.0, 3, 1.0, 0.0), atol=0.01)
    assert shares[1] == shares[4] == 0


def test_each_row_has_its_own_rule():
    logits = np.tile([0.0, 0.1, 0.0, 0.05], (300, 1))
    mixed = rule(300, np.tile([0, 1e-30, 1], 100), np.tile([0, 0, 2], 100))
    tokens = jax.jit(sample)(logits, mixed, np.arange(300)).reshape(100, 3)
    assert [set(column.tolist()) for column in tokens.T] == [{1}, {1}, {1, 3}]


def test_penalties_have_the_right_sign_and_touch_only_seen_tokens():
    logits, history = np.array([[2.0, -2.0, 2.0, -2.0]]), np.array([[0, 1, 1, 1, 2, 3]])

    def result(*amounts):
        penalties = Penalties(*np.array([*amounts, 2])[:, None])
        return penalised(logits, penalties, history, np.array([3]), 64)[0].tolist()

    assert result(2, 0, 0) == [1, -4, 2, -2]
    assert result(1, 0, 0) == [2, -2, 2, -2]
    assert result(1, 0.5, 0.25) == [2, -3.25, 2, -2]  # The prompt's two tokens do not count.
