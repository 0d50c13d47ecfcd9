import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quillax import sharding
from quillax.batch import UNSCORED, Batch, Tokens
from quillax.model.kernels import Kernels, Mask, attention, cross_entropy, matmul
from quillax.model.weights import abstract_params
from tests.helpers import assert_trees_close, toy_model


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
def test_bfloat16_products(kernel, shapes):
    actual, expected = (
        forward_and_backward(lambda a, b, f=f: f(a, b).mT, *normal(*shapes))
        for f in (kernel, matmul.float32)
    )
    assert_trees_close(actual, expected, 0.02)


@pytest.mark.parametrize("rows", [1, 5, 33])
def test_float32_products_on_the_cpu(rows):
    actual, expected = (
        forward_and_backward(kernel, *normal((rows, 24), (40, 24)))
        for kernel in (matmul.float32_on_cpu, matmul.float32)
    )
    assert_trees_close(actual, expected, 1e-6)


def test_cpu_products_are_bfloat16_in_both_directions():
    gradient = jax.grad(lambda a, b: (matmul.bfloat16_on_cpu(a, b) ** 2).sum(), (0, 1))
    program = jax.jit(gradient).lower(*normal((4, 8), (6, 8))).as_text()
    products = [line.rpartition(" : ")[2] for line in program.splitlines() if "dot_general" in line]
    assert [(types.count("bf16"), types.endswith("f32>")) for types in products] == [(2, True)] * 3


@pytest.mark.parametrize("packed", [False, True])
def test_blocked_attention_equals_the_reference(packed):
    positions, segments = np.arange(300)[None], None
    if packed:
        positions, segments = np.r_[0:100, 0:200][None], np.repeat([0, 1], [100, 200])[None]
    allowed = Mask(positions, positions, segments, segments).allowed()
    actual, expected = (
        forward_and_backward(
            functools.partial(kernel, allowed=allowed, matmul=matmul.float32),
            *normal((2, 4, 300, 8), (2, 2, 300, 8), (2, 2, 300, 8)),
        )
        for kernel in (attention.blocked, attention.reference)
    )
    assert_trees_close(actual, expected, 1e-5)


@pytest.mark.parametrize("logits_per_chunk", [10, 700, 10**6])
def test_chunked_cross_entropy_equals_the_reference(logits_per_chunk):
    targets = np.r_[np.arange(20), 60, UNSCORED, 0]
    recipe = cross_entropy.Recipe(61, matmul.float32, logits_per_chunk)
    arguments = normal((23, 16), (64, 16))
    actual, expected = (
        forward_and_backward(lambda x, head, f=f: f(x, head, targets, recipe), *arguments)
        for f in (cross_entropy.chunked, cross_entropy.reference)
    )
    assert_trees_close(actual, expected, 1e-5)
    assert_trees_close(cross_entropy.chunked(*arguments, targets, recipe), expected[0], 1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 1, 1, 2)])
def test_skipping_unscored_tokens_changes_nothing(shape, monkeypatch):
    monkeypatch.setattr(Kernels, "logits_per_chunk", 400)
    kernels, targets = Kernels(mesh=sharding.make_mesh(shape)), np.full((2, 20), UNSCORED)
    targets[0, 3::2], targets[1, -1] = 7, 60
    actual, expected = (
        forward_and_backward(
            lambda x, head, sparse=sparse: kernels.cross_entropy(
                x, head, jnp.asarray(targets), 61, is_sparse=sparse
            ),
            *normal((2, 20, 16), (64, 16)),
        )
        for sparse in (True, False)
    )
    assert_trees_close(actual, expected, 1e-5)


def test_chunked_cross_entropy_never_holds_all_the_logits():
    hidden, head = (jax.ShapeDtypeStruct((rows, 8), np.float32) for rows in (4096, 8192))
    recipe = cross_entropy.Recipe(8192, matmul.float32, 2**20)
    gradient = jax.grad(
        lambda x, w: cross_entropy.chunked(x, w, np.zeros(4096, int), recipe), (0, 1)
    )
    memory = jax.jit(gradient).lower(hidden, head).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 8192 * 4 / 4


@pytest.mark.parametrize("packed", [False, True])
def test_cudnn_gets_the_right_layout_and_mask(packed):
    """XLA's implementation stands in for cuDNN's behind the same function."""
    positions = np.r_[0:6, 0:10][None] if packed else np.arange(16)[None]
    segments = np.repeat([0, 1], [6, 10])[None] if packed else None
    mask, real = Mask(positions, positions, segments, segments), jax.nn.dot_product_attention
    q, k, v = normal((1, 4, 16, 8), (1, 2, 16, 8), (1, 2, 16, 8))

    def through_xla(*arrays, implementation, **options):
        assert implementation == "cudnn"
        return real(*(x.astype(np.float32) for x in arrays), **options)

    with mock.patch("jax.nn.dot_product_attention", side_effect=through_xla) as called:
        actual = Kernels("bfloat16", "gpu", True).attention(q, k, v, mask, cached=False)
    assert called.call_count == 1
    assert_trees_close(actual, attention.reference(q, k, v, mask.allowed(), matmul.float32), 0.02)


def test_the_gpu_program_holds_flash_attention():
    mesh = sharding.make_mesh((2, 2, 1, 1))
    model = toy_model(Kernels("bfloat16", "gpu", True, mesh), width=128, kv_heads=2, context=128)
    ids = jnp.zeros((4, 128), jnp.int32)
    gradient = jax.jit(jax.grad(lambda params: model.loss(params, Batch(Tokens(ids), ids))[0]))
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    with mock.patch(f"{cudnn}.check_cudnn_version", return_value=91500):
        lowered = gradient.trace(abstract_params(model, mesh)).lower(lowering_platforms=("cuda",))
    assert "__cudnn$fmhaSoftmaxBackward" in lowered.as_text()


def test_a_slower_kernel_is_announced():
    assert "cuDNN flash attention" in Kernels("bfloat16", "gpu", True).describe(64)
    assert "cuDNN's is faster" in Kernels("bfloat16", "gpu", True).describe(20)
    assert "cuDNN's is faster" in Kernels("float32", "gpu", True).describe(64)
