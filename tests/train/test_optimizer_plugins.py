import inspect
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import quillax
from quillax import OptimizerConfig, sharding
from quillax.model import Kernels
from quillax.model.layers import Part
from quillax.train.optimizer import make_optimizer, parameter_groups, scale_by_group
from quillax.train.optimizer_check import check_optimizer
from quillax.train.step import abstract_state
from tests.helpers import assert_same_run, assert_trees_close, fit, losses, random_params, toy_model
from tests.train.test_step import three_updates

HERE = __name__


def by_layer(tree):
    """As a model with a module for each layer would hold its weights."""
    layers = [jax.tree.map(lambda x, n=n: x[n], tree["blocks"]) for n in range(2)]
    return tree | {"blocks": layers}


@pytest.mark.parametrize("name", ["adafactor", "lamb"])
def test_an_optimizer_by_name_does_what_it_would_to_unstacked_layers(name):
    model, config = toy_model(width=128), OptimizerConfig(name=f"optax:{name}", clip=0)
    theirs, params = getattr(optax, name)(0.01), by_layer(random_params(model))
    state, update = theirs.init(params), jax.jit(theirs.update)
    for seed in 1, 2, 3:
        updates, state = update(by_layer(random_params(model, seed)), state, params)
    decayed = jax.tree.map(lambda u, w: u - 0.01 * 0.1 * w if w.ndim == 2 else u, updates, params)
    ours = three_updates(make_optimizer(model, config, 0.01, 0.1), model)
    assert_trees_close(by_layer(ours), decayed, 1e-4)


def adam_by_group(model, config, learning_rate, weight_decay):
    adam = optax.scale_by_adam(b1=config.first_beta, b2=config.beta2, eps=1e-10)
    return optax.chain(adam, scale_by_group(model, config, learning_rate, weight_decay))


def test_a_plugin_can_have_the_built_in_groups_and_mup():
    model = toy_model()
    ours, mine = (OptimizerConfig(name=name, clip=0) for name in ("adamw", f"{HERE}:adam_by_group"))
    updates = [
        three_updates(make_optimizer(model, each, 0.01, 0.1), model) for each in (ours, mine)
    ]
    assert_trees_close(*updates, 1e-6)
    groups = parameter_groups(model, mine)
    assert (groups["head"], groups["blocks"]["mlp"]["up"]) == ("head", "hidden")


def test_state_is_sharded_like_its_weight_unless_it_is_factored():
    model = toy_model(Kernels(mesh=sharding.make_mesh((1, 2, 1, 2))), width=128)
    mesh = model.kernels.mesh

    def state(name):
        return abstract_state(model, OptimizerConfig(name=name), mesh).optimizer

    first_moment = optax.tree.get(state("optax:adam"), "mu")["blocks"]["mlp"]["up"][1]
    assert first_moment.sharding == sharding.named(mesh, "hidden", "width")
    factors = optax.tree.get(state("optax:adafactor"), "v_col")["blocks"]["mlp"]["up"][1]
    assert factors.shape == (256,) and factors.sharding.is_fully_replicated


@pytest.mark.slow
def test_adafactor_trains_resumes_and_shards(tmp_path, text_file):
    settings = {
        "model": {"width": 128, "layers": 1},
        "optimizer": {"name": "optax:adafactor", "learning_rate": 0.1},
        "train": {"steps": 8},
        "data": {"validation": 0},
    }
    fit(tmp_path / "one", text_file, 7, **settings)
    for stop in 3, 7:
        fit(tmp_path / "split", text_file, stop, **settings, mesh={"fsdp": 2, "tensor": 2})
    np.testing.assert_allclose(losses(tmp_path / "split"), losses(tmp_path / "one"), rtol=1e-4)
    assert losses(tmp_path / "one")[-1][1] < losses(tmp_path / "one")[0][1] - 0.01


def noisy_polyak(model, config, learning_rate, weight_decay):
    """It reads the loss, and its state holds a random key and, as GaLore's does, empty arrays."""
    noise, direction = optax.add_noise(1e-4, 0, key=3), optax.contrib.scale_by_galore(rank=2)
    return optax.chain(noise, direction, optax.polyak_sgd(learning_rate))


@pytest.mark.slow
def test_an_optimizer_may_read_the_loss_and_keep_a_random_key(tmp_path, text_file):
    settings = {"optimizer": {"name": f"{HERE}:noisy_polyak"}, "data": {"validation": 0}}
    fit(tmp_path / "whole", text_file, 4, **settings)
    for stop in 2, 4:
        fit(tmp_path / "halves", text_file, stop, **settings)
    assert_same_run(tmp_path / "halves", tmp_path / "whole")


REFUSED = {
    "optax:lbfgs": "value_fn",
    "optax:rprop": "would not follow the schedule",
    "optax.contrib:dpsgd": "l2_norm_clip",
    "optax.contrib:schedule_free_adamw": "evaluated at other weights",
    "optax.contrib:schedule_free_sgd": "evaluated at other weights",
    "optax.contrib:sophia": "obj_fn",
}


def catalogue():
    for module in optax, optax.contrib:
        for name, value in inspect.getmembers(module, inspect.isfunction):
            is_optimizer = "learning_rate" in next(iter(inspect.signature(value).parameters), "")
            if is_optimizer and not name.startswith(("_", "scale_by")):
                yield f"{module.__name__}:{name}"


@pytest.mark.slow
def test_all_of_optax_is_accepted_or_refused_by_name():
    model, refusals = toy_model(layers=1), {}
    for name in catalogue():
        try:
            check_optimizer(OptimizerConfig(name=name), model)
        except quillax.InputError as error:
            refusals[name] = str(error)
    assert refusals.keys() == REFUSED.keys()
    for name, reason in REFUSED.items():
        assert name in refusals[name] and reason in refusals[name]


def growing(rate):
    return optax.GradientTransformation(lambda _: 0, lambda updates, count, _: (updates, count / 2))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (optax.inject_hyperparams(optax.sgd), "would not follow the schedule"),
        (lambda rate: optax.sgd(float(rate)), "traced rate"),
        (lambda rate: optax.lookahead(optax.sgd(rate), 5, 0.5), "the loss alone"),
        (growing, "types of its state change"),
    ],
    ids=["injected", "concrete", "lookahead", "growing"],
)
def test_an_unusable_optimizer_is_refused_before_anything_is_written(
    tmp_path, text_file, monkeypatch, make, reason
):
    def optimizer(model, config, learning_rate, weight_decay):
        return make(learning_rate)

    monkeypatch.setattr(sys.modules[HERE], "mine", optimizer, raising=False)
    with pytest.raises(quillax.InputError, match=f"(?s){HERE}:mine cannot be used.*{reason}"):
        fit(tmp_path, text_file, optimizer={"name": f"{HERE}:mine"})
    assert not any(tmp_path.iterdir())


def test_muon_takes_stacked_experts_one_at_a_time():
    model = toy_model(Kernels(mesh=sharding.make_mesh((1, 2, 1, 2))), block=f"{HERE}:Experts")
    updates = three_updates(make_optimizer(model, OptimizerConfig(), 1, 0), model)
    singular_values = np.linalg.svd(updates["blocks"]["experts"], compute_uv=False)
    assert singular_values.shape == (2, 3, 8)
    np.testing.assert_allclose(singular_values, 1, atol=0.25)


class Experts(Part):
    @nn.compact
    def __call__(self, x, mask, rotate, cache=None, dropout_keys=None):
        experts = self.weight("experts", {"experts": 3, "hidden": 8, "width": x.shape[2]})
        return x + (x @ experts.mean(0).T) @ experts.mean(0), cache
