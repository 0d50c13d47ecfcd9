"""Sharding, on eight simulated devices. QUILLAX_EVERY_MESH=1 tries all twenty meshes."""

import functools
import itertools
import math
import os
from unittest import mock

import jax
import numpy as np
import pytest

import quillax
from quillax import sharding
from quillax.batch import Batch, Tokens
from quillax.model import Kernels, Transformer
from quillax.model.kernels.hardware import Device
from quillax.train import muon
from quillax.train.loop import step_program
from quillax.train.plan import Plan
from quillax.train.step import StepInputs, loss_and_gradients, state_from
from tests.helpers import GPT2, assert_trees_close, random_params, toy_config

ONE = (1, 1, 1, 1)
MESHES = [(1, 2, 2, 2), (2, 1, 1, 4), (1, 8, 1, 1), (2, 1, 4, 1)]
if os.environ.get("QUILLAX_EVERY_MESH"):
    MESHES = [mesh for mesh in itertools.product((1, 2, 4, 8), repeat=4) if math.prod(mesh) == 8]
SHAPE = {"layers": 3, "width": 64, "heads": 16, "kv_heads": 8, "dropout": 0.1}
SMALL = {"heads": 4, "kv_heads": 2, "dropout": 0.1}
VARIANTS = {
    "default": SHAPE,
    "deep gpt2": SHAPE | GPT2 | {"layers": 13, "width": 32},
    "relative": SMALL | {"positions": "relative", "norm_place": "post", "mlp": "relu2"},
    "alibi": SMALL
    | {"positions": "alibi", "window": 9, "global_every": 2, "context": 128}
    | {"bigrams": 64, "matches": True, "attention_gate": True},
    "encoder": SMALL | {"architecture": "encoder", "positions": "sinusoidal"},
    "paired": SMALL
    | {"architecture": "encoder-decoder", "key_shift": True, "value_embeddings": True},
}


def planned(shape, **sections):
    config = toy_config(optimizer={"learning_rate": 0.005}).updated(sections)
    kernels = Kernels.tuned(config.model, sharding.make_mesh(shape), Device.current(), "float32")
    return config, Plan.choose(
        config, Transformer.sized(config.model, 259, kernels), Device.current()
    )


def batch(seed, plan):
    rng = np.random.default_rng(seed)
    ids, targets = rng.integers(
        0, 259, (2, plan.micro_batches, plan.rows, plan.model.config.context)
    )
    segments = np.cumsum(ids % 16 == 0, axis=2)
    source = Tokens(targets, None, segments) if plan.model.config.has_source else None
    return jax.device_put(
        Batch(Tokens(ids, None, segments, source=source), targets), plan.batch.sharding
    )


@functools.cache
def gradients_and_losses(shape, variant="default", remat="none", steps=10):
    config, plan = planned(shape, model=VARIANTS[variant], train={"remat": remat})
    state = state_from(plan.model, config.optimizer, random_params(plan.model))
    state, inputs = (
        jax.device_put(state, jax.tree.map(lambda leaf: leaf.sharding, plan.state)),
        StepInputs.at(config, 1, 10),
    )
    gradient = plan.model.kernels.jit(functools.partial(loss_and_gradients, plan.model))
    gradients = jax.device_get(gradient(state.params, batch(0, plan), inputs.key)[1])
    # Softmax ignores a bias on keys, so its gradient is rounding error alone.
    gradients["blocks"]["attention"].pop("key_bias", None)
    program, losses = step_program(config, plan), []
    for step in range(steps):
        state, metrics = program(state, batch(step % 2, plan), StepInputs.at(config, step + 1, 10))
        losses.append(float(metrics.loss))
    return gradients, losses


@pytest.mark.parametrize("shape", MESHES, ids=str)
@pytest.mark.slow
def test_a_mesh_gives_the_gradients_and_losses_of_one_device(shape):
    (gradients, losses), (expected, expected_losses) = map(gradients_and_losses, (shape, ONE))
    assert_trees_close(gradients, expected, 1e-4)
    np.testing.assert_allclose(losses, expected_losses, atol=1e-4)
    assert losses[-1] < losses[1] - 0.1


@pytest.mark.parametrize(
    ("variant", "remat"),
    [
        ("default", "products"),
        ("deep gpt2", "full"),
        ("relative", "none"),
        ("alibi", "full"),
        ("encoder", "none"),
        ("paired", "products"),
    ],
)
@pytest.mark.slow
def test_in_every_variant_sharding_and_rematerialisation_change_no_gradient(variant, remat):
    actual = gradients_and_losses((1, 2, 2, 2), variant, remat, 0)[0]
    assert_trees_close(actual, gradients_and_losses(ONE, variant, "none", 0)[0], 1e-4)


def compiled_step(config, plan):
    ids, inputs = plan.batch, StepInputs.at(config, 1, 9)
    return step_program(config, plan).lower(plan.state, Batch(Tokens(ids), ids), inputs).compile()


@functools.cache
def memory(shape, remat="none"):
    """Bytes of state and of temporaries on each device, for the same micro-batch on each."""
    rows = 2 * shape[0] * shape[1]
    model = {"layers": 16, "width": 256, "heads": 4, "context": 1024}
    config, plan = planned(shape, model=model, train={"batch_size": rows, "remat": remat})
    found = compiled_step(config, plan).memory_analysis()
    compiled = found.argument_size_in_bytes + found.temp_size_in_bytes
    return np.array(
        [found.argument_size_in_bytes, found.temp_size_in_bytes, plan.bytes_per_device / compiled]
    )


@pytest.mark.parametrize(
    ("shape", "remat", "state", "activations"),
    [
        ((1, 4, 1, 1), "none", 0.26, 1.1),
        ((1, 1, 1, 4), "none", 0.26, 0.36),
        ((1, 1, 4, 1), "none", 1.0, 0.45),
        (ONE, "products", 1.0, 0.5),
        (ONE, "full", 1.0, 0.2),
    ],
)
@pytest.mark.slow
def test_what_each_axis_and_policy_divides(shape, remat, state, activations):
    ratios = memory(shape, remat) / memory(ONE)
    assert ratios[0] <= state and ratios[1] <= activations
    assert memory(shape, remat)[2] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("shape", [(8, 1, 1, 1), (2, 2, 1, 2), (1, 8, 1, 1)])
def test_muon_shares_its_matrices_among_the_devices(shape):
    stack = np.random.default_rng(0).normal(size=(15, 32, 16)).astype(np.float32)
    kernels, placed = (
        Kernels(mesh=sharding.make_mesh(shape)),
        sharding.spec("layers", "hidden", "width"),
    )
    with mock.patch.object(muon, "orthogonalized", side_effect=muon.orthogonalized) as spy:
        actual = jax.jit(lambda x: muon.orthogonalized_on_mesh(x, placed, kernels))(stack)
    assert spy.call_args_list[0].args[0].shape == (2, 32, 16)
    np.testing.assert_allclose(actual, muon.orthogonalized(stack, Kernels()), atol=1e-4)


def test_the_program_does_not_grow_with_depth():
    shallow, deep = (compiled_step(*planned(ONE, model={"layers": n})).as_text() for n in (16, 128))
    assert deep.count("\n") < 1.2 * shallow.count("\n")


@pytest.mark.slow
def test_a_deep_sharded_model_trains_validates_and_samples(tmp_path, text_file):
    sections = {"model": {"layers": 13}, "mesh": {"fsdp": 2, "context": 2, "tensor": 2}}
    result = quillax.Trainer(toy_config(text_file, **sections), tmp_path).fit()
    alone = quillax.load(tmp_path, "float32").generate("\n", temperature=0.8, seed=0)
    assert result.sample == alone[0].text and result.val_loss < 3
