import functools

import jax
import numpy as np
import optax
import pytest

from quillax import OptimizerConfig, sharding
from quillax.batch import UNSCORED, Batch, Tokens
from quillax.model import Kernels
from quillax.model.weights import map_weights
from quillax.train.muon import orthogonalized
from quillax.train.optimizer import make_optimizer
from quillax.train.schedule import learning_rate
from quillax.train.step import (
    StepInputs,
    abstract_state,
    key_data,
    loss_and_gradients,
    state_from,
    train_step,
)
from tests.helpers import assert_trees_close, random_params, toy_model
from tests.numpy_model import numpy_logits, token_losses

IDS, TARGETS = np.random.default_rng(0).integers(0, 259, (2, 8, 64))
LENGTHS = [1, 60, 7, 33, 2, 48, 19, 5]
TARGETS[np.arange(64) >= np.array(LENGTHS)[:, None]] = UNSCORED
INPUTS = StepInputs(np.float32(0.01), np.float32(0.1), key_data(3))


def batch_of(micro_batches):
    return Batch(Tokens(IDS.reshape(micro_batches, -1, 64)), TARGETS.reshape(micro_batches, -1, 64))


def on_mesh(shape, **settings):
    model = toy_model(Kernels(mesh=sharding.make_mesh(shape)), context=64, **settings)
    abstract = abstract_state(model, OptimizerConfig(), model.kernels.mesh)
    state = state_from(model, OptimizerConfig(), random_params(model))
    return model, jax.device_put(state, jax.tree.map(lambda leaf: leaf.sharding, abstract))


@functools.cache
def gradients(shape, micro_batches, dropout=0.2):
    model, state = on_mesh(shape, dropout=dropout)
    program = model.kernels.jit(functools.partial(loss_and_gradients, model))
    return program(state.params, batch_of(micro_batches), INPUTS.key)


def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches():
    model = toy_model(context=64)
    each = [
        token_losses(numpy_logits(model, random_params(model), ids[:length]), targets[:length])
        for ids, targets, length in zip(IDS, TARGETS, LENGTHS, strict=True)
    ]
    assert gradients((1, 1, 1, 1), 4, 0)[0] == pytest.approx(np.concatenate(each).mean(), 1e-5)
    assert gradients((1, 1, 1, 1), 1)[0] != pytest.approx(np.concatenate(each).mean(), 1e-3)


@pytest.mark.parametrize(
    ("shape", "micro_batches"),
    [((1, 1, 1, 1), 2), ((1, 1, 1, 1), 8), ((4, 1, 1, 1), 1), ((2, 2, 1, 1), 2)],
)
def test_devices_and_accumulation_change_nothing_even_with_dropout(shape, micro_batches):
    assert_trees_close(gradients(shape, micro_batches), gradients((1, 1, 1, 1), 1), 1e-5)


def test_a_step_that_is_not_finite_is_skipped_and_counted():
    model, state = on_mesh((1, 1, 1, 1))
    step = model.kernels.jit(functools.partial(train_step, model, OptimizerConfig()))
    state, _ = step(state, batch_of(1), INPUTS)
    state.params["embedding"] = state.params["embedding"].at[IDS[1, 0]].set(np.inf)
    after, metrics = step(state, batch_of(1), INPUTS)
    assert (state.skipped, after.skipped, metrics.skipped) == (0, 1, 1)
    jax.tree.map(np.testing.assert_array_equal, after[:2], state[:2])


def three_updates(optimizer, model):
    params = random_params(model)
    state, update = optimizer.init(params), Kernels().jit(optimizer.update)
    for seed in 1, 2, 3:
        updates, state = update(random_params(model, seed), state, params)
    return updates


def test_adamw_equals_optax():
    model, config = toy_model(), OptimizerConfig(name="adamw", width_scaled=False)
    matrices = map_weights(lambda weight: weight.is_matrix, model)
    adamw = optax.adamw(0.01, b1=0.9, b2=0.95, eps=1e-10, weight_decay=0.1, mask=matrices)
    expected = three_updates(optax.chain(optax.clip_by_global_norm(1), adamw), model)
    assert_trees_close(
        three_updates(make_optimizer(model, config, 0.01, 0.1), model), expected, 1e-5
    )


def test_muon_is_near_optax():
    model, config = toy_model(kv_heads=2), OptimizerConfig(clip=0)
    ours = three_updates(make_optimizer(model, config, 0.01, 0), model)["blocks"]
    # optax corrects its momentum's bias, so it gets ours and is left to orthogonalise and scale.
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
    numbers = jax.tree.map(lambda x: axes if x.ndim == 3 else None, random_params(model))
    muon = optax.contrib.muon(0.01, beta=0, muon_weight_dimension_numbers=numbers)
    theirs = three_updates(optax.chain(optax.trace(0.9, nesterov=True), muon), model)["blocks"]
    for branch, name in ("mlp", "up"), ("mlp", "down"), ("attention", "key"):
        a, b = (np.ravel(np.array(each[branch][name])) for each in (ours, theirs))
        assert np.corrcoef(a, b)[0, 1] > 0.97 and np.std(a) == pytest.approx(np.std(b), rel=0.25)


@pytest.mark.parametrize(("rows", "smallest"), [(40, 0.02), (400, 0.006)])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_muon_keeps_singular_vectors_and_brings_their_values_near_one(rows, smallest, precision):
    noise = np.random.default_rng(0).normal(size=(rows, rows + 8))
    left, _, right = np.linalg.svd(noise, full_matrices=False)
    stack = left * np.geomspace(1, smallest, rows) @ right * np.array([1e-6, 1e3, 0])[:, None, None]
    kernels = Kernels(precision)
    made = kernels.jit(functools.partial(orthogonalized, kernels=kernels))(stack.astype(np.float32))
    assert not made[2].any()
    for matrix in left.T @ made[:2] @ right.T:
        assert np.abs(matrix - np.eye(rows)).max() < 0.25


@pytest.mark.parametrize(("name", "hidden_ratio"), [("muon", 0.5), ("adamw", 0.25)])
def test_updates_shrink_with_width(name, hidden_ratio):
    """At 4 x the width, Adam's entries are a quarter, and an orthogonal matrix's are a half."""

    def sizes(width):
        model = toy_model(width=width)
        updates = three_updates(make_optimizer(model, OptimizerConfig(name=name), 1, 0), model)
        return np.array(
            [
                np.std(x)
                for x in (updates["blocks"]["mlp"]["up"], updates["head"], updates["embedding"])
            ]
        )

    np.testing.assert_allclose(sizes(128) / sizes(32), [hidden_ratio, 0.25, 1], rtol=0.1)


def test_schedules():
    wsd = OptimizerConfig(learning_rate=2, warmup=0.2, decay=0.4)
    assert [learning_rate(wsd, step, 10) for step in range(1, 11)] == pytest.approx(
        [1, 2, 2, 2, 2, 2, 2, 1.5, 1, 0.5]
    )
    cosine = OptimizerConfig(learning_rate=2, schedule="cosine", warmup=0.1, final_rate=0.1)
    expected = optax.cosine_decay_schedule(2, 90, alpha=0.1)(np.arange(90)).tolist()
    assert [learning_rate(cosine, step, 100) for step in range(11, 101)] == pytest.approx(
        expected, 1e-5
    )
