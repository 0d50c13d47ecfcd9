import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quillax
from quillax.batch import UNSCORED, Batch, Tokens
from quillax.model.layers import Part
from quillax.train.objectives import objective_for
from quillax.train.step import loss_and_gradients
from tests.helpers import assert_trees_close, fit, metrics, random_params, toy_config, toy_model
from tests.train.test_step import IDS, INPUTS, TARGETS, batch_of, on_mesh

FOCAL, HERE = "examples.training:focal_loss", __name__


def plain_log_probabilities(model, params):
    """From the full logits of the whole batch."""
    tokens = jax.tree.map(lambda x: x[0], batch_of(1).tokens)
    log_p = jax.nn.log_softmax(model.logits(params, model.forward(params, tokens)[0]))
    return jnp.take_along_axis(log_p, TARGETS[..., None], axis=2)[..., 0][TARGETS != UNSCORED]


def accumulated(path, shape, micro_batches):
    model, state = on_mesh(shape)
    objective = objective_for(quillax.TrainConfig(objective=path))
    program = model.kernels.jit(functools.partial(loss_and_gradients, model, objective=objective))
    return program(state.params, batch_of(micro_batches), INPUTS.key)


@pytest.mark.parametrize(("shape", "micro_batches"), [((1, 1, 1, 1), 4), ((1, 2, 1, 2), 2)])
def test_an_objective_gives_the_whole_batchs_mean_however_it_is_split(shape, micro_batches):
    model = toy_model(context=64)

    def focal(params):
        log_p = plain_log_probabilities(model, params)
        return -jnp.mean((1 - jnp.exp(log_p)) ** 2 * log_p), {"cross_entropy": -log_p.mean()}

    (loss, custom), gradients = jax.jit(jax.value_and_grad(focal, has_aux=True))(
        random_params(model)
    )
    assert_trees_close(accumulated(FOCAL, shape, micro_batches), (loss, gradients, custom), 1e-4)


def hard_tokens(model, params, batch, hidden):
    """Its weight depends on the model, and is less than one."""
    log_p = model.log_probabilities(params, hidden, batch.targets)
    weights = jnp.where(log_p < -6, 1e-3, 0)
    return -jnp.sum(weights * log_p), weights.sum(), {}


def test_a_weight_may_depend_on_the_model():
    model = toy_model(context=64)
    log_p = np.array(
        jax.jit(functools.partial(plain_log_probabilities, model))(random_params(model))
    )
    loss = accumulated(f"{HERE}:hard_tokens", (1, 1, 1, 1), 4)[0]
    assert loss == pytest.approx(-log_p[log_p < -6].mean(), 1e-5)


def hundredfold(model, params, batch, hidden):
    total = -model.log_probabilities(params, hidden, batch.targets).sum()
    return 100 * total, jnp.sum(batch.targets != UNSCORED), {"nats": total}


@pytest.mark.slow
def test_a_large_loss_is_not_divergence_and_its_metrics_are_logged(tmp_path, text_file):
    fit(tmp_path, text_file, train={"objective": f"{HERE}:hundredfold", "steps": 12})
    rows = metrics(tmp_path)
    assert rows[0]["nats"] == pytest.approx(np.log(259), 1e-5)
    assert rows[-1]["nats"] < rows[0]["nats"] - 1
    assert [row["loss"] for row in rows] == pytest.approx([100 * row["nats"] for row in rows])

    with pytest.raises(quillax.InputError, match=r"train\.objective was .*hundredfold"):
        fit(tmp_path, text_file, train={"steps": 12})
    with pytest.raises(quillax.InputError, match=f"--allow-plugin {HERE}:hundredfold"):
        quillax.inherited(tmp_path, tmp_path / "child")
    allowed = quillax.inherited(tmp_path, tmp_path / "child", allow_plugin=f"{HERE}:hundredfold")
    assert allowed.train.objective == f"{HERE}:hundredfold"


def scored(batch):
    return batch.targets != UNSCORED


BROKEN = {
    "sums over rows, not means.*Its sum": lambda b, h: ((h**2).mean(), scored(b).sum(), {}),
    "Its metric size": lambda b, h: (0, scored(b).sum(), {"size": (h**2).mean()}),
    "all UNSCORED.*Its weight": lambda b, h: (0, b.targets.size, {}),
    "not finite": lambda b, h: (scored(b).sum() / scored(b).sum(), 0, {}),
    r"sum of shape \(3,\)": lambda b, h: (scored(b).sum(1), 0, {}),
    r"must return \(sum, weight, metrics\)": lambda b, h: h.sum(),
    "metric loss, which is Quillax's own": lambda b, h: (0, 0, {"loss": 0}),
    "AttributeError.*labels": lambda b, h: b.labels,
}


@pytest.mark.parametrize(("rule", "broken"), BROKEN.items(), ids=range(len(BROKEN)))
def test_a_broken_rule_is_named_before_anything_is_written(
    tmp_path, text_file, monkeypatch, rule, broken
):
    def objective(model, params, batch, hidden):
        return broken(batch, hidden)

    monkeypatch.setattr(sys.modules[HERE], "mine", objective, raising=False)
    trainer = quillax.Trainer(toy_config(text_file, train={"objective": f"{HERE}:mine"}), tmp_path)
    for attempt in trainer.fit, trainer.dry_run:
        with pytest.raises(quillax.InputError, match=f"{HERE}:mine.*{rule}"):
            attempt()
    assert not any(tmp_path.iterdir())


def test_settings_that_an_objective_would_ignore_are_refused():
    with pytest.raises(quillax.InputError, match="label-smoothing is for cross-entropy"):
        quillax.TrainConfig(objective=FOCAL, label_smoothing=0.1)
    with pytest.raises(quillax.InputError, match="Choose cross-entropy"):
        quillax.TrainConfig(objective="focal")


class PenalisedBlock(Part):
    """It sows a loss and a statistic for each token."""

    @nn.compact
    def __call__(self, x, mask, rotate, cache=None, dropout_keys=None):
        update = self.linear("mix", x, {"hidden": self.config.width, "width": self.config.width})
        self.sow("losses", "size", 0.3 * jnp.mean(update**2, axis=2))
        self.sow("statistics", "positive", jnp.mean(update > 0, axis=2))
        return x + update, cache


@pytest.mark.parametrize(("micro_batches", "padding"), [(3, 1)])
def test_auxiliary_losses_reach_the_gradient_however_a_batch_is_split(micro_batches, padding):
    model = toy_model(context=64, block=f"{HERE}:PenalisedBlock")
    params = random_params(model)

    def by_hand(params):
        x = params["embedding"][IDS]
        x, size, positive = x / jnp.sqrt(jnp.mean(x**2, axis=2, keepdims=True)), 0, 0
        for matrix in params["blocks"]["mix"]:
            update = x @ matrix.T
            size += 0.3 * jnp.mean(update**2)
            positive += jnp.mean(update > 0) / 2
            x += update
        loss = -plain_log_probabilities(model, params).mean()
        return loss + size, (loss, {"aux_loss/size": size, "statistic/positive": positive})

    def padded(rows, value):
        rows = np.pad(rows, ((0, padding), (0, 0)), constant_values=value)
        return rows.reshape(micro_batches, -1, 64)

    gradients, (loss, custom) = jax.jit(jax.grad(by_hand, has_aux=True))(params)
    batch = Batch(Tokens(padded(IDS, 0)), padded(TARGETS, UNSCORED))
    actual = jax.jit(functools.partial(loss_and_gradients, model))(params, batch, INPUTS.key)
    assert_trees_close(actual, (loss, gradients, custom), 1e-4)


class PeekingBlock(Part):
    @nn.compact
    def __call__(self, x, mask, rotate, cache=None, dropout_keys=None):
        return x + jnp.roll(self.norm("norm", x), -1, axis=1), cache


def test_a_block_that_sees_the_next_token_does_not_train(tmp_path, text_file):
    with pytest.raises(quillax.InputError, match=r"PeekingBlock.*causal"):
        fit(tmp_path, text_file, model={"block": f"{HERE}:PeekingBlock"})
    assert not any(tmp_path.iterdir())
