import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from quillax import sharding
from quillax.batch import UNSCORED, Batch, Tokens
from quillax.model.kernels import Kernels, Mask, TokenLayout, attention, cross_entropy, matmul
from quillax.model.kernels.hardware import Device
from tests.helpers import assert_trees_close, random_params, toy_model


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def forward_and_backward(function, *arguments):
    def both(*arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, pull_back(normal(result.shape)[0].astype(result.dtype))

    return Kernels().jit(both)(*arguments)


@pytest.mark.parametrize("kernel", [matmul.bfloat16, matmul.bfloat16_on_cpu])
@pytest.mark.parametrize("shapes", [[(1, 40), (9, 40)], [(2, 3, 17, 8), (2, 3, 5, 8)]])
@pytest.mark.parametrize("form", ["mk,nk", "mk,kn", "km,kn"])
def test_bfloat16_products(kernel, shapes, form):
    def product(a, b):
        return kernel(a.mT if form[0] == "k" else a, b.mT if form[3] == "k" else b, form).mT

    actual, expected = (
        forward_and_backward(f, *normal(*shapes)) for f in (product, lambda a, b: b @ a.mT)
    )
    assert_trees_close(actual, expected, 0.02)


@pytest.mark.parametrize("rows", [1, 5, 33])
def test_float32_products_on_the_cpu(rows):
    actual, expected = (
        forward_and_backward(kernel, *normal((rows, 24), (40, 24)))
        for kernel in (matmul.float32_on_cpu, matmul.float32)
    )
    assert_trees_close(actual, expected, 1e-6)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_one_row_gets_its_batchs_result_and_no_weight_is_copied(precision):
    kernels, (rows, weight) = Kernels(precision), normal((2, 192), (520, 192))
    weight = kernels.cast_or_quantize(jnp.asarray(weight))

    def repeated(row, weight, steps):
        def step(_, last):
            return kernels.matmul(row + 0 * last[:, :192], weight)

        return jax.lax.fori_loop(0, steps, step, jnp.zeros((1, 520)))

    program = kernels.jit(repeated, decodes=True).lower(rows[:1], weight, 2).compile()
    together = kernels.jit(kernels.matmul)(rows, weight)
    assert_trees_close(program(rows[:1], weight, 2), together[:1], 1e-5)
    assert program.memory_analysis().temp_size_in_bytes < 520 * 192 / 4
    slower = r"%(ynn_fusion|reduce-window)\S* = f32\[520"
    assert not re.search(slower, program.as_text())


def test_the_compiler_leaves_a_models_products_in_bfloat16_on_a_cpu():
    model, ids = toy_model(Kernels("bfloat16"), layers=1, width=128), np.zeros((4, 32), np.int32)
    gradient = model.kernels.jit(jax.grad(lambda p: model.loss(p, Batch(Tokens(ids), ids))[0]))
    lowered = gradient.lower(random_params(model))
    products = [x.rpartition(" : ")[2] for x in lowered.as_text().split("\n") if "dot_general" in x]
    assert {(types.count("bf16"), types.endswith("f32>")) for types in products} == {(2, True)}
    if Device.current().has_bfloat16:
        program = lowered.compile().as_text()
        types = dict(re.findall(r"%(\S+) = (\w+)\[", program))
        operands = re.findall(r"= \w+\[\d+,\d+\]\S* dot\(%([^\s,]+)", program)
        assert [types[name] for name in operands] == ["bf16"] * 3 * 8


def mask_of(*lengths, **options):
    """One row of documents."""
    positions = np.concatenate([np.arange(length) for length in lengths])[None]
    segments = np.repeat(np.arange(len(lengths)), lengths)[None] if len(lengths) > 1 else None
    layout = TokenLayout(positions, segments)
    return Mask(layout, layout, is_unpacked=segments is None, **options)


@pytest.mark.parametrize(
    ("mask", "mesh"),
    [
        (mask_of(300), None),
        (mask_of(100, 200), None),
        (mask_of(300, window=33), None),
        (mask_of(100, 200, window=34), (1, 1, 2, 2)),
        (mask_of(100, 200, window=20, is_causal=False), (2, 1, 2, 1)),
    ],
)
def test_attention_in_blocks_or_bands_equals_the_reference(mask, mesh):
    def with_bias(kernel, q, k, v, slopes):
        return kernel(
            q, k, v, mask, jax.tree_util.Partial(lambda s, d: s * d[:, None] / 50, slopes)
        )

    kernels = Kernels(mesh=mesh and sharding.make_mesh(mesh))
    actual, expected = (
        forward_and_backward(
            functools.partial(with_bias, kernel),
            *normal((2, 4, 300, 8), (2, 2, 300, 8), (2, 2, 300, 8), (2, 4, 300, 1)),
        )
        for kernel in (
            functools.partial(kernels.attention, cached=False),
            functools.partial(attention.reference, matmul=matmul.float32),
        )
    )
    assert attention.has_narrow_window(mask) == bool(mask.window)
    assert_trees_close(actual, expected, 1e-5)


def test_a_windows_work_and_memory_are_linear_in_the_length():
    def cost(length):
        x = jax.ShapeDtypeStruct((1, 2, length, 16), np.float32)
        attend = functools.partial(
            Kernels().attention, mask=mask_of(length, window=256), cached=False
        )
        program = jax.jit(jax.grad(lambda x: attend(x, x, x).sum())).lower(x)
        flops = program.cost_analysis()["flops"]
        return np.array([flops, program.compile().memory_analysis().temp_size_in_bytes]) / length

    assert (cost(16_384) / cost(2048)).max() < 1.1


@pytest.mark.parametrize(("logits_per_chunk", "smoothing"), [(10, 0), (700, 0.2), (10**6, 0)])
def test_chunked_cross_entropy_equals_the_reference(logits_per_chunk, smoothing):
    targets = np.r_[np.arange(20), 60, UNSCORED, 0]
    loss_options = cross_entropy.LossOptions(
        61, matmul.float32, logits_per_chunk, smoothing=smoothing
    )
    arguments = normal((23, 16), (64, 16))
    actual, expected = (
        forward_and_backward(lambda x, head, f=f: f(x, head, targets, loss_options), *arguments)
        for f in (cross_entropy.chunked, cross_entropy.reference)
    )
    assert_trees_close(actual, expected, 1e-5)
    labels = optax.smooth_labels(np.eye(61)[targets], smoothing)
    each = optax.softmax_cross_entropy(arguments[0] @ arguments[1][:61].T, labels)
    total = cross_entropy.chunked(*arguments, targets, loss_options)
    assert_trees_close(total, each[targets != UNSCORED].sum(), 1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 1, 1, 2)])
def test_skipping_unscored_tokens_changes_nothing(shape, monkeypatch):
    monkeypatch.setattr(Kernels, "logits_per_chunk", 400)
    kernels, targets = Kernels(mesh=sharding.make_mesh(shape)), np.full((2, 20), UNSCORED)
    targets[0, 3::2], targets[1, -1] = 7, 60
    actual, expected = (
        forward_and_backward(
            lambda x, head, sparse=sparse: kernels.cross_entropy(
                x, head, jnp.asarray(targets), 61, is_sparse=sparse, smoothing=0.1
            ),
            *normal((2, 20, 16), (64, 16)),
        )
        for sparse in (True, False)
    )
    assert_trees_close(actual, expected, 1e-5)


def test_chunked_cross_entropy_never_holds_all_the_logits():
    hidden, head = (jax.ShapeDtypeStruct((rows, 8), np.float32) for rows in (4096, 8192))
    loss_options = cross_entropy.LossOptions(8192, matmul.float32, 2**20)
    gradient = jax.grad(
        lambda x, w: cross_entropy.chunked(x, w, np.zeros(4096, int), loss_options), (0, 1)
    )
    memory = jax.jit(gradient).lower(hidden, head).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 8192 * 4 / 4


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 1, 2, 2)])
def test_log_probabilities_equal_those_of_the_full_logits(shape, monkeypatch):
    monkeypatch.setattr(Kernels, "logits_per_chunk", 400)
    kernels = Kernels(mesh=sharding.make_mesh(shape))
    targets = np.r_[np.arange(0, 57, 3), 60, UNSCORED, 0].reshape(1, 22).repeat(2, axis=0)

    def plain(x, head):
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ head[:61].T, targets)
        return jnp.where(targets == UNSCORED, 0, -losses)

    actual, expected = (
        forward_and_backward(f, *normal((2, 22, 16), (64, 16)))
        for f in (lambda x, head: kernels.log_probabilities(x, head, targets, 61), plain)
    )
    assert_trees_close(actual, expected, 1e-5)


def test_log_probabilities_never_hold_all_the_logits(monkeypatch):
    monkeypatch.setattr(Kernels, "logits_per_chunk", 2**22)
    hidden, head = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1, 4096, 8), (8192, 8)])

    def loss(x, head):
        return jnp.sum(Kernels().log_probabilities(x, head, np.zeros((1, 4096), int), 8192) ** 2)

    memory = jax.jit(jax.grad(loss, (0, 1))).lower(hidden, head).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 8192 * 4 / 4
