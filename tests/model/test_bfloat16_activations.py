"""The kernels that a GPU trains with between its matmuls, run here on any device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quillax import sharding
from quillax.batch import UNSCORED, Batch, Tokens
from quillax.model.kernels import Kernels, cross_entropy, matmul, norm
from tests.helpers import GPT2, assert_trees_close, random_params, toy_model
from tests.model.test_kernels import forward_and_backward, normal

NARROW = Kernels("bfloat16", activations="bfloat16")


@pytest.mark.parametrize("has_bias", [False, True])
def test_norms_equal_the_reference(has_bias):
    x, gain, bias = normal((3, 50, 24), (24,), (24,))
    x = np.float32(jnp.bfloat16(x + 2))
    actual, expected = (
        forward_and_backward(functools.partial(f, epsilon=0.3), x, gain, bias if has_bias else None)
        for f in (NARROW.norm, norm.reference)
    )
    assert actual[0].dtype == jnp.bfloat16
    assert_trees_close(actual, expected, 0.01)


def test_a_bias_gets_its_gradient_in_float32():
    y = jnp.ones((4099, 2), jnp.bfloat16)  # bfloat16 cannot hold that count.
    gradient = jax.grad(lambda bias: NARROW.add_bias(y, bias).astype(float).sum())(np.ones(2, "f"))
    assert gradient.tolist() == [4099, 4099]


@pytest.mark.parametrize("settings", [{}, GPT2])
def test_no_activation_is_saved_in_float32(settings):
    model = toy_model(
        Kernels("bfloat16", "gpu", activations="bfloat16"), width=48, context=20, **settings
    )
    ids = np.zeros((3, 20), np.int32)
    _, backward = jax.eval_shape(
        lambda p: jax.vjp(lambda p: model.forward(p, Tokens(ids))[0], p), random_params(model)
    )
    saved = [x.dtype for x in jax.tree.leaves(backward) if x.shape in [(3, 20, 48), (3, 20, 96)]]
    assert saved.count(jnp.bfloat16) >= 7
    assert saved.count(jnp.float32) <= 2  # The embeddings' norm.


@pytest.mark.parametrize(
    ("settings", "remat"), [({"lora_rank": 2, "lora_alpha": 1}, "none"), (GPT2, "products")]
)
def test_a_models_gradients_are_near_float32s(settings, remat):
    ids = np.random.default_rng(0).integers(0, 259, (2, 8, 32))

    def gradients(kernels):
        model = toy_model(kernels, layers=1, **settings).clone(remat=remat)
        loss = jax.value_and_grad(lambda p: model.loss(p, Batch(Tokens(ids[0]), ids[1]))[0])
        found = kernels.jit(loss)(random_params(model))
        found[1]["blocks"]["attention"].pop("key_bias", None)  # The softmax makes it zero.
        return found

    assert_trees_close(gradients(NARROW), gradients(Kernels()), 0.15)


@pytest.mark.parametrize(
    ("scale", "mesh", "options"),
    [
        (0.5, (1, 1, 1, 1), {}),
        (0.5, (2, 1, 1, 2), {"smoothing": 0.2, "is_sparse": True}),
        (16, (1, 1, 1, 1), {}),
        (16, (1, 1, 1, 2), {}),
    ],
    ids=["ordinary", "sharded and smoothed", "overflowing", "overflowing and sharded"],
)
def test_cross_entropy_in_a_single_pass_equals_the_reference(scale, mesh, options, monkeypatch):
    monkeypatch.setattr(Kernels, "logits_per_chunk", 700)
    kernels = Kernels("bfloat16", mesh=sharding.make_mesh(mesh), activations="bfloat16")
    targets = np.r_[np.arange(0, 60, 3), 60, UNSCORED, 0, UNSCORED]
    hidden, head = (np.float32(jnp.bfloat16(x)) for x in normal((24, 16), (64, 16)))
    loss_options = cross_entropy.LossOptions(
        61, matmul.float32, 0, smoothing=options.get("smoothing", 0)
    )

    def fast(x, head):
        rows = x.reshape(2, 12, 16), head, jnp.reshape(targets, (2, 12))
        return kernels.cross_entropy(*rows, 61, **options)

    def plain(x, head):
        return cross_entropy.reference(x, head, targets, loss_options)

    actual, expected = (forward_and_backward(f, hidden, head * scale) for f in (fast, plain))
    assert_trees_close(actual[0], expected[0], 1e-3)
    assert_trees_close(actual[1], expected[1], 0.01)


def test_a_token_that_is_all_but_certain_keeps_its_small_gradient():
    head = np.float32(jnp.bfloat16(normal((16, 16))[0]))
    targets, loss_options = np.arange(16), cross_entropy.LossOptions(16, matmul.float32, 0)
    head *= 3.5 / np.linalg.norm(head, axis=1, keepdims=True)
    actual, expected = (
        jax.grad(loss)(1.5 * head)
        for loss in (
            lambda x: NARROW.cross_entropy(x[None], head, targets[None], 16),
            lambda x: cross_entropy.reference(x, head, targets, loss_options),
        )
    )
    assert np.abs(expected).max() < 0.01
    assert_trees_close(actual, expected, 0.05)
