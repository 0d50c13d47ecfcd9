"""On the device at hand: kernels against their references, decoding, and an exact resume."""

import functools
import sys
import sysconfig
import tempfile

import jax
import numpy as np

import quillax
from quillax import sharding
from quillax.model.kernels import Kernels, Mask, Places, attention, cross_entropy, matmul, set_up
from quillax.model.kernels.hardware import Device

set_up()
device, rng, failures = Device.at_hand(), np.random.default_rng(0), []
config = quillax.Config.from_preset(
    "small",
    data={"paths": f"{sysconfig.get_path('stdlib')}/a*.py"},
    model={"width": 128, "heads": 2, "layers": 2, "dropout": 0.1},
    train={"steps": 20, "precision": "bfloat16", "deterministic": True},
    mesh={"data": 1},
)
kernels = Kernels.for_training(config, sharding.make_mesh(), device)
print(device.name, "with", kernels.describe(config.model, config.row_length))


def check(name, error, limit):
    failures.extend([name] * (not error <= limit))
    print(f"{name}: {error:.2g}, against a limit of {limit:g}", flush=True)


def compare(name, fast, plain, limit, *shapes):
    """By the worst relative error of the result and the gradients."""
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    slope = rng.normal(size=jax.eval_shape(plain, *inputs).shape).astype(np.float32)

    def both(function, *inputs):
        result, pull_back = jax.vjp(lambda *x: function(*x).astype("float32"), *inputs)
        return result, *pull_back(slope)

    pairs = zip(
        *(kernels.jit(functools.partial(both, f))(*inputs) for f in (fast, plain)), strict=True
    )
    check(name, np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]), limit)


whole = Places(np.arange(512)[None])
packed = Places(np.r_[0:200, 0:312][None], np.repeat([0, 1], [200, 312])[None])
for name, mask in {
    "causal": Mask(whole, whole, is_plain=True),
    "windowed": Mask(whole, whole, window=40, is_plain=True),
    "packed": Mask(packed, packed),
    "packed and windowed": Mask(packed, packed, window=40),
    "unmasked": Mask(whole, whole, is_causal=False, is_plain=True),
}.items():
    fast = functools.partial(kernels.attention, mask=mask, cached=False)
    plain = functools.partial(attention.reference, mask=mask, bias=None, matmul=matmul.float32)
    compare(f"{name} attention", fast, plain, 0.02, (2, 4, 512, 64), *[(2, 2, 512, 64)] * 2)

targets, recipe = rng.integers(0, 1000, 512), cross_entropy.Recipe(1000, matmul.float32, 0)
compare(
    "cross-entropy",
    lambda x, head: kernels.cross_entropy(x[None], head / 8, targets[None], 1000),
    lambda x, head: cross_entropy.reference(x, head / 8, targets, recipe),
    *(0.02, (512, 64), (1024, 64)),
)
for precision, limit in ("bfloat16", 0.01), ("float8", 0.1):
    own = Kernels.for_training(
        config.updated({"train": {"precision": precision}}), kernels.mesh, device
    )
    compare(f"{precision} products", own.linear, matmul.float32, limit, (512, 256), (384, 256))

with tempfile.TemporaryDirectory() as folder:
    straight = quillax.Trainer(config, f"{folder}/straight").fit()
    quillax.Trainer(config, f"{folder}/resumed").fit(7)
    resumed = quillax.Trainer(config, f"{folder}/resumed").fit()
    check("resumed loss", abs(straight.val_loss - resumed.val_loss), 0)
    exact = quillax.load(f"{folder}/straight", "float32")
    for precision, limit in ("float32", 1e-3), ("bfloat16", 0.1), ("int8", 0.2):
        made = quillax.load(f"{folder}/straight", precision).generate(
            [[100]], max_tokens=40, seed=0, logprobs=0, ignore_eos=True
        )[0]
        expected = jax.nn.log_softmax(exact.logits([100, *made.token_ids]))
        gaps = [
            abs(each.logprob - expected[n, each.token_id]) for n, each in enumerate(made.logprobs)
        ]
        check(f"{precision} decoding", np.max(gaps), limit)
sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)
