"""The FLOPs behind budgets and MFU, against XLA's own count."""

import jax
import numpy as np
import pytest

from quillax import OptimizerConfig
from quillax.batch import Batch, Tokens
from quillax.model import flops_per_token
from quillax.model.weights import map_weights, replace_leaves
from quillax.train.optimizer import trainable
from tests.helpers import toy_model

LENGTH = 128
SHAPE = {"width": 512, "heads": 4, "context": LENGTH, "vocab_size": 2048}


def compilers_count(model, freeze_embeddings=False):
    ids = jax.numpy.zeros((2, LENGTH), np.int32)
    tokens = Tokens(ids, source=Tokens(ids) if model.config.has_source else None)
    params = map_weights(lambda weight: jax.ShapeDtypeStruct(weight.shape, np.float32), model)
    trained = trainable(model, OptimizerConfig(freeze_embeddings=freeze_embeddings), params)

    def loss(trained, params):
        return model.loss(replace_leaves(params, trained), Batch(tokens, ids))[0]

    return jax.jit(jax.grad(loss)).lower(trained, params).cost_analysis()["flops"] / ids.size


def masked_flops(config):
    """At this length, the masked half of causal attention is computed too."""
    if config.architecture == "encoder":
        return 0
    return 6 * config.layers * LENGTH * config.heads * config.resolved_head_dim


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_heads": 2},
        {"width": 256, "head_dim": 256, "kv_heads": 1},
        {"lora_rank": 8},
        {"architecture": "encoder", "width": 256, "head_dim": 256},
        {"architecture": "encoder-decoder", "width": 256, "head_dim": 256},
    ],
    ids=str,
)
def test_flops_agree_with_the_compilers_count(settings):
    model = toy_model(**SHAPE | settings)
    computed = flops_per_token(model) + masked_flops(model.config)
    assert 0.985 < computed / compilers_count(model) <= 1


def test_a_frozen_head_needs_no_gradient():
    model = toy_model(**SHAPE, tie_embeddings=True)
    computed = flops_per_token(model, freeze_embeddings=True) + masked_flops(model.config)
    assert 0.985 < computed / compilers_count(model, freeze_embeddings=True) <= 1


@pytest.mark.parametrize("architecture", ["decoder", "encoder"])
def test_a_window_counts_the_keys_that_its_mask_allows(architecture):
    config = toy_model(architecture=architecture, window=100, global_every=2, context=1000).config
    distances = np.subtract.outer(np.arange(1000), np.arange(1000))
    visible = distances >= 0 if architecture == "decoder" else np.ones_like(distances, bool)
    keys = (visible.sum() + (visible & (abs(distances) < 100)).sum()) / 1000
    assert config.attention_flops(1000) == pytest.approx(12 * keys * config.width, rel=0.005)
