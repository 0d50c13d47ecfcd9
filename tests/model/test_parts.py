"""Plug-in parts: what they declare, what they report, and the rules that they are held to."""

import sys
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import quillax
from quillax.batch import Tokens
from quillax.config.settings import setting
from quillax.interop import families
from quillax.model import flops_per_token
from quillax.model.checks import check_parts
from quillax.model.weights import map_weights
from tests.helpers import assert_same_run, fit, losses, random_params, random_run, toy_model
from tests.model.test_patterns import Scanned, Unrolled
from tests.model.test_transformer import IDS

ODD, GRU, EXPERTS = "tests.model.odd_parts:", "examples.parts:MinGRU", "examples.parts:Experts"
EXAMPLE = {"pattern": (GRU, "attention"), "feed_forward": EXPERTS}
PARALLEL = "examples.plugins:ParallelBlock"


def small(**settings):
    return toy_model(**{"layers": 1, "width": 16, "heads": 2, "context": 12} | settings)


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({"block": ODD + "SeesNextToken"}, "SeesNextToken is not causal"),
        ({"block": ODD + "MixesRows"}, "does not keep rows independent"),
        ({"block": ODD + "ConvolvesWithoutState"}, "cached decoding equals the forward pass"),
        ({"block": ODD + "SowsElsewhere"}, "'balance' in the Flax collection 'intermediates'"),
        ({"block": ODD + "NeedsRandomness"}, "NeedsRandomness cannot run as a part"),
        ({"pattern": [ODD + "ReadsPadding"]}, "cached decoding equals the forward pass"),
        ({"pattern": [ODD + "ResetsOnlyAtFirstToken"]}, "does not keep packed documents apart"),
        ({"pattern": [ODD + "LosesState"]}, "must return its state"),
        ({"pattern": [EXPERTS]}, "must be a subclass of Mixer"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_broken_rule_is_named(settings, rule):
    with pytest.raises(quillax.InputError, match=rule):
        check_parts(small(**settings).config)


@pytest.mark.parametrize(
    "settings",
    [
        {"block": PARALLEL, "key_shift": True, "attention_gate": True, "positions": "learned"},
        {"block": ODD + "BlockWithState"},
        {"feed_forward": EXPERTS, "architecture": "encoder-decoder"},
        {"block": PARALLEL, "architecture": "encoder"},
        {"pattern": [ODD + "Pointwise"], "width": 4096},
    ],
    ids=str,
)
@pytest.mark.slow
def test_sound_parts_pass(settings):
    assert check_parts(small(**settings).config) is None


@pytest.mark.slow
def test_a_stored_block_that_cannot_decode_still_scores(tmp_path):
    block = ODD + "ConvolvesWithoutState"
    random_run(tmp_path, layers=1, block=block)
    lm = quillax.load(tmp_path, "float32", allow_plugin=block)
    assert np.isfinite(lm.logits([1, 2, 3])).all()
    with pytest.raises(quillax.InputError, match="cached decoding"):
        lm.generate("a")


def test_a_stored_block_that_sows_elsewhere_can_still_take_steps():
    model = small(block=ODD + "SowsElsewhere")
    _, aux = jax.eval_shape(model.forward_with_aux, random_params(model), Tokens(IDS[:, :12]))
    assert aux == ({}, {})


def test_roles_and_flops_follow_what_parts_declare():
    stock, model = small(), small(block=ODD + "StockLayers")
    weights = map_weights(lambda weight: weight, model)["blocks"]
    kernel = weights["pointwise"]["kernel"]
    assert (kernel.role, kernel.fan_in, kernel.fan_out) == ("hidden", 16, 48)
    assert {
        weights[name][key].role for name, key in [("declared", "kernel"), ("norm", "scale")]
    } == {"vector"}
    assert flops_per_token(model) - flops_per_token(stock) == 6 * (16 * 48 + 16 * 16)

    # Two experts of half the size cost what one GELU MLP does.
    router, dense = 6 * 16 * 4, flops_per_token(small(mlp="gelu"))
    assert flops_per_token(small(feed_forward=EXPERTS)) == dense + router
    rest = 6 * (3 * 16 * 32 + 259 * 16)
    assert flops_per_token(small(pattern=[GRU])) == rest + 6 * 3 * 16 * 16 + 12 * 16


@pytest.mark.parametrize("kernels", [Scanned(), Unrolled()], ids=["scanned", "unrolled"])
def test_losses_are_summed_over_layers_and_statistics_averaged(kernels):
    shape = {"layers": 5, "window": 4, "global_every": 2}
    model = toy_model(kernels, block=ODD + "StockLayers", **shape).clone(remat="full")
    _, aux = jax.jit(model.forward_with_aux)(random_params(model), Tokens(IDS))
    assert jax.tree.map(lambda x: x.tolist(), aux) == ({"size": [1.25, 1.25]}, {"constant": 3.0})


@pytest.mark.slow
def test_the_example_trains_resumes_shards_and_generates(text_file, tmp_path):
    settings = {"model": EXAMPLE, "train": {"steps": 12}}
    fit(run := tmp_path / "run", text_file, **settings)
    assert losses(run)[-1][1] < losses(run)[0][1] - 0.3
    fit(tmp_path / "halves", text_file, 5, **settings)
    fit(tmp_path / "halves", text_file, **settings)
    assert_same_run(tmp_path / "halves", run)
    mesh = {"fsdp": 2, "tensor": 2, "context": 2}
    fit(tmp_path / "split", text_file, 4, **settings, mesh=mesh)
    np.testing.assert_allclose(losses(tmp_path / "split"), losses(run)[:4], rtol=1e-4)

    for precision in "float32", "int8":
        lm = quillax.load(run, precision, allow_plugin=[GRU, EXPERTS])
        (made,) = lm.generate([[116, 104]], temperature=0, max_tokens=9)
        assert lm.logits([116, 104, *made.token_ids])[1:-1].argmax(1).tolist() == made.token_ids


@pytest.mark.parametrize("part", [{"pattern": [GRU]}, {"feed_forward": EXPERTS}], ids=str)
def test_a_stored_run_cannot_import_a_part_by_itself(part, text_file, tmp_path, monkeypatch):
    random_run(run := tmp_path / "run", heads=2, **part)
    monkeypatch.delitem(sys.modules, "examples.parts")
    for attempt in [
        lambda: quillax.load(run),
        lambda: quillax.inherited(run, tmp_path / "child"),
        lambda: quillax.finetuning(run, tmp_path / "child"),
        lambda: fit(run, text_file),
    ]:
        with pytest.raises(quillax.InputError, match=r"examples\.parts"):
            attempt()
    with pytest.raises(quillax.InputError, match=r"cannot have model\.\S+ examples\.parts:\w+\.$"):
        quillax.export(run, tmp_path / "out")
    assert "examples.parts" not in sys.modules
    assert quillax.inherited(run, tmp_path / "child", {"model": part}).model.plugins


def test_export_refuses_a_setting_that_no_family_claims(monkeypatch):
    @dataclass(frozen=True)
    class Later(quillax.ModelConfig):
        softcap: float = setting(0.0, "A setting of some later release.")

    monkeypatch.setattr(families, "ModelConfig", Later)
    assert families.family_of(Later(pattern=["window"], window=8)).model_type == "qwen3"
    with pytest.raises(quillax.InputError, match=r"cannot have model\.softcap 30"):
        families.family_of(Later(softcap=30.0))
    with pytest.raises(quillax.InputError, match=r"model\.pattern window attention"):
        families.family_of(Later(pattern=["window", "attention"], window=8))
