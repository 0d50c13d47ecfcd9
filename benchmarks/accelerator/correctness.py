"""On the device at hand: kernels against their references, decoding, and an exact resume."""

import functools
import sys
import sysconfig
import tempfile

import jax
import numpy as np
from harness import make_parser

import quillax
from quillax import sharding
from quillax.batch import UNSCORED, Batch, Tokens
from quillax.model import Transformer
from quillax.model.kernels import (
    Kernels,
    Mask,
    TokenLayout,
    attention,
    cross_entropy,
    matmul,
    norm,
    runtime,
)
from quillax.model.kernels.hardware import Device
from quillax.model.weights import map_weights

rng, failures = np.random.default_rng(0), []


def check(name, error, limit):
    if not error <= limit:
        failures.append(name)
    print(f"{name}: {error:.2g}, against a limit of {limit:g}", flush=True)


def worst_error(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return np.max([np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in pairs])


def compare(kernels, name, fast, plain, limit, *shapes):
    """By the worst relative error of the result and the gradients."""
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    cotangent = rng.normal(size=jax.eval_shape(plain, *inputs).shape).astype(np.float32)

    def both(function, *inputs):
        result, pull_back = jax.vjp(lambda *x: function(*x).astype("float32"), *inputs)
        return result, *pull_back(cotangent)

    results = (kernels.jit(functools.partial(both, f))(*inputs) for f in (fast, plain))
    check(name, worst_error(*results), limit)


def check_attention(kernels):
    whole = TokenLayout(np.arange(512)[None])
    packed = TokenLayout(np.r_[0:200, 0:312][None], np.repeat([0, 1], [200, 312])[None])
    for name, mask in {
        "causal": Mask(whole, whole, is_unpacked=True),
        "windowed": Mask(whole, whole, window=40, is_unpacked=True),
        "packed": Mask(packed, packed),
        "packed and windowed": Mask(packed, packed, window=40),
        "unmasked": Mask(whole, whole, is_causal=False, is_unpacked=True),
    }.items():
        fast = functools.partial(kernels.attention, mask=mask, cached=False)
        plain = functools.partial(attention.reference, mask=mask, bias=None, matmul=matmul.float32)
        shapes = (2, 4, 512, 64), (2, 2, 512, 64), (2, 2, 512, 64)
        compare(kernels, f"{name} attention", fast, plain, 0.02, *shapes)


def check_cross_entropy(kernels, name, scale, limit):
    targets = np.where(rng.random(512) < 0.1, UNSCORED, rng.integers(0, 1000, 512))
    loss_options = cross_entropy.LossOptions(1000, matmul.float32, 0)
    compare(
        kernels,
        name,
        lambda x, head: kernels.cross_entropy(x[None], head * scale, targets[None], 1000),
        lambda x, head: cross_entropy.reference(x, head * scale, targets, loss_options),
        *(limit, (512, 64), (1024, 64)),
    )


def check_norms(kernels):
    fast, plain = (functools.partial(f, epsilon=1e-5) for f in (kernels.norm, norm.reference))
    compare(kernels, "LayerNorm", fast, plain, 0.01, (4, 512, 256), (256,), (256,))
    fast, plain = (functools.partial(f, bias=None) for f in (fast, plain))
    compare(kernels, "RMSNorm", fast, plain, 0.01, (4, 512, 256), (256,))


def check_gradients(kernels, preset):
    """Of a whole model with random weights, against float32."""
    shape = {"layers": 2, "width": 128, "heads": 2, "context": 256}
    config = quillax.Config.from_preset(preset, model=shape).model
    fast, plain = (Transformer.sized(config, 1100, k) for k in (kernels, Kernels("float32", "gpu")))
    params = map_weights(
        lambda w: np.float32(rng.normal(w.name.endswith("norm"), 0.05, w.shape)), plain
    )
    ids = rng.integers(0, 1100, (2, 16, 256))

    def gradients(model):
        gradient = jax.grad(lambda p: model.loss(p, Batch(Tokens(ids[0]), ids[1]))[0])
        found = model.kernels.jit(gradient)(params)
        found["blocks"]["attention"].pop("key_bias", None)  # The softmax makes it zero.
        return found

    check(f"{preset}'s gradients", worst_error(gradients(fast), gradients(plain)), 0.05)


def check_decoding(run):
    exact = quillax.load(run, "float32")
    for precision, limit in ("float32", 1e-3), ("bfloat16", 0.1), ("int8", 0.2):
        model, gaps = quillax.load(run, precision), []
        for prompts in [[100] * 20], [[100], [101, 32, 97], [102] * 30]:
            made = model.generate(prompts, max_tokens=40, seed=0, logprobs=0, ignore_eos=True)
            for prompt, completion in zip(prompts, made, strict=True):
                logits = exact.logits([*prompt, *completion.token_ids])[len(prompt) - 1 :]
                expected = np.asarray(jax.nn.log_softmax(logits))
                pairs = zip(completion.logprobs, expected, strict=False)
                gaps += [abs(token.logprob - row[token.token_id]) for token, row in pairs]
        check(f"{precision} decoding", np.max(gaps), limit)


def check_resume_and_decoding(config):
    with tempfile.TemporaryDirectory() as folder:
        straight = quillax.Trainer(config, f"{folder}/straight").fit()
        quillax.Trainer(config, f"{folder}/resumed").fit(7)
        resumed = quillax.Trainer(config, f"{folder}/resumed").fit()
        check("resumed loss", abs(straight.val_loss - resumed.val_loss), 0)
        check_decoding(f"{folder}/straight")


def check_kernels(config):
    device, mesh = Device.current(), sharding.make_mesh()
    kernels, float8 = (
        Kernels.for_training(config.updated({"train": {"precision": name}}), mesh, device)
        for name in ("bfloat16", "float8")
    )
    print(device.name, "with", kernels.describe(config.model, config.row_length))
    check_attention(kernels)
    check_cross_entropy(kernels, "cross-entropy", 1 / 8, 0.02)
    check_cross_entropy(kernels, "cross-entropy of over 100 nats", 5, 0.1)
    check_norms(kernels)
    shapes = (512, 256), (384, 256)
    compare(kernels, "bfloat16 matmuls", kernels.linear, matmul.float32, 0.01, *shapes)
    compare(float8, "float8 matmuls", float8.linear, matmul.float32, 0.1, *shapes)
    for preset in "gpt2-124m", "base-160m":
        check_gradients(kernels, preset)


def main():
    make_parser(__doc__).parse_args()
    runtime.enable_compile_cache()
    config = quillax.Config.from_preset(
        "small",
        data={"paths": f"{sysconfig.get_path('stdlib')}/a*.py"},
        model={"width": 128, "heads": 2, "layers": 2, "dropout": 0.1},
        train={"steps": 20, "precision": "bfloat16", "deterministic": True},
        mesh={"data": 1},
    )
    check_kernels(config)
    check_resume_and_decoding(config)
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
