"""What can be shown of the GPU and TPU paths without those devices."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

import quillax
from quillax import ModelConfig, sharding
from quillax.batch import Batch, Tokens
from quillax.generate import programs
from quillax.generate.running_batch import row_inputs
from quillax.model import Cache, Kernels, Transformer
from quillax.model.inference import for_inference
from quillax.model.kernels import attention, flash, float8, hardware, matmul, runtime
from quillax.model.stacked import unstacked
from quillax.train.plan import Plan
from quillax.train.step import StepInputs, train_step
from tests.helpers import assert_trees_close, fit, losses, random_params, toy_config, toy_model
from tests.model.test_kernels import forward_and_backward, mask_of, normal

GPU, TPU = Kernels("bfloat16", "gpu", True), Kernels("bfloat16", "tpu")
MASKS = {
    "causal": mask_of(256),
    "packed": mask_of(60, 196),
    "windowed": mask_of(256, window=5),
    "packed, windowed both ways": mask_of(60, 196, window=5, is_causal=False),
}


def assert_equals_the_reference(kernels, mask):
    actual, expected = (
        forward_and_backward(kernel, *normal((1, 4, 256, 64), (1, 2, 256, 64), (1, 2, 256, 64)))
        for kernel in (
            functools.partial(kernels.attention, mask=mask, cached=False),
            functools.partial(attention.reference, mask=mask, bias=None, matmul=matmul.float32),
        )
    )
    assert_trees_close(actual, expected, 0.02)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_cudnn_gets_the_right_layout_and_mask(mask):
    """XLA's implementation stands in for cuDNN's behind the same function."""
    real = jax.nn.dot_product_attention

    def through_xla(*arrays, implementation, **options):
        assert implementation == "cudnn"
        return real(*(x.astype(np.float32) for x in arrays), **options)

    with mock.patch("jax.nn.dot_product_attention", side_effect=through_xla) as called:
        assert_equals_the_reference(GPU, mask)
    assert called.call_count == 1


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_splash_equals_the_reference_when_interpreted(mask):
    interpreted = functools.partial(flash.splash, interpret=True)
    with mock.patch.object(flash, "splash", side_effect=interpreted) as called:
        assert_equals_the_reference(TPU, mask)
    assert called.call_count == 1


@pytest.mark.parametrize(
    ("device", "platform", "precision", "wanted"),
    [
        ("h100", "cuda", "bfloat16", ["__cudnn$fmhaSoftmaxBackward"]),
        ("h100", "cuda", "float8", ["__cudnn$fmhaSoftmaxBackward", "f8E4M3FN", "f8E5M2"]),
        ("tpu-v5p", "tpu", "bfloat16", ["tpu_custom_call", "splash_mha_fwd", "splash_mha_dkv"]),
    ],
)
def test_the_training_step_lowers_with_its_fast_kernels(device, platform, precision, wanted):
    shape = {
        "width": 128,
        "heads": 2,
        "kv_heads": 2,
        "context": 384,
        "window": 64,
        "global_every": 2,
    }
    config, named = (
        toy_config(model=shape, train={"precision": precision}),
        hardware.Device.named(device),
    )
    mesh = sharding.make_mesh((2, 2, 1, 2))
    model = Transformer.sized(config.model, 259, Kernels.for_training(config, mesh, named))
    plan = Plan.choose(config, model, named)
    step, ids = jax.jit(functools.partial(train_step, plan.model, config.optimizer)), plan.batch
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    with mock.patch(f"{cudnn}.check_cudnn_version", return_value=91500):
        traced = step.trace(plan.state, Batch(Tokens(ids), ids), StepInputs.at(config, 1, 9))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert [name for name in wanted if name in text] == wanted
    assert "384x384xi1" not in text  # No full mask, and so no full scores.


@pytest.mark.parametrize(("platform", "precision"), [("cuda", "int8"), ("tpu", "bfloat16")])
def test_decoding_lowers_to_one_loop_over_narrow_weights(platform, precision):
    model = toy_model(Kernels(precision, "gpu" if platform == "cuda" else platform))
    outer = random_params(model)
    params = for_inference(
        model, iter([outer, *unstacked(outer.pop("blocks"), model.config.layer_specs)])
    )
    vocabulary = programs.Vocabulary(*np.ones((2, 259), bool))
    arguments = params, Cache.empty(model.config, 4, 32, "bfloat16"), row_inputs([None] * 4, 32)
    traced = jax.jit(functools.partial(programs.decode, model, tokens_per_step=1)).trace(
        *arguments, vocabulary, 8
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    loop = next(line for line in text.splitlines() if "stablehlo.while" in line)
    assert "callback" not in text
    assert {"int8": "64x32xi8", "bfloat16": "64x32xbf16"}[precision] in loop
    assert "<64x32xf32>" not in text


def test_float8_products_are_near_the_reference_at_any_scale():
    x, weight = normal((33, 48), (20, 48))
    actual, expected = (
        forward_and_backward(kernel, x * 1e4, weight * 1e-6)
        for kernel in (float8.linear, matmul.float32)
    )
    assert_trees_close(actual, expected, 0.12)


def test_float8_follows_the_loss_curve(tmp_path, text_file):
    for precision in "float8", "float32":
        fit(tmp_path / precision, text_file, train={"precision": precision})
    gaps = np.abs(np.array(losses(tmp_path / "float8")) - losses(tmp_path / "float32"))
    assert 1e-5 < gaps.max() < 0.05


@pytest.mark.parametrize(("rows", "most"), [(512, 512), (500, 504), (67, 68)])
def test_a_gpu_pads_no_more_rows_than_it_must(rows, most):
    config = quillax.Config.from_preset("gpt2-124m", train={"batch_size": rows}, mesh={"data": 1})
    size = quillax.Trainer(config, "unused").dry_run("h100").micro_batch_size
    assert size > 32 and size * -(-rows // size) <= most


def test_a_slower_kernel_is_announced():
    assert "cuDNN flash attention" in GPU.describe(ModelConfig(), 256)
    assert "splash attention" in TPU.describe(ModelConfig(), 256)
    for kernels, settings, length in [
        (GPU, {"width": 80}, 256),
        (GPU, {"positions": "alibi"}, 256),
        (Kernels("float32", "gpu", True), {}, 256),
        (TPU, {}, 100),
    ]:
        assert "is faster" in kernels.describe(ModelConfig(**settings), length)


def test_a_gpu_that_jax_cannot_use_stops_training(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(runtime, "glob", mock.Mock(glob=lambda _: ["/dev/nvidia0"]))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    runtime.refuse_cpu_fallback()  # The tests ask for the CPU by name.
    jax.config.update("jax_platforms", None)
    try:
        with pytest.raises(quillax.InputError, match=r"\[cuda\]"):
            fit(tmp_path / "run", text_file)
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert not (tmp_path / "run").exists()
