import functools

import numpy as np
import pytest

import quillax
from quillax.model.kernels import int8, matmul


@pytest.mark.parametrize(
    "product", [functools.partial(int8.linear, multiply=matmul.int8), int8.weight_only_linear]
)
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("inputs", [256, 96, 7])
def test_a_product_is_close_to_the_exact_one(product, rows, inputs):
    x, weight = (np.random.default_rng(n).normal(size=(n, inputs)) for n in (rows, 40))
    exact = x @ weight.T
    error = product(x, int8.quantized(weight)) - exact
    assert 1e-4 < np.linalg.norm(error) / np.linalg.norm(exact) < 0.015


def test_an_outlier_does_not_drown_the_other_channels():
    x, weight = np.random.default_rng(0).normal(size=(2, 32, 256))
    x[:, 3], weight[:, 3] = 100, 0
    exact = x @ weight.T
    error = int8.linear(x, int8.quantized(weight), matmul.int8) - exact
    assert np.linalg.norm(error) / np.linalg.norm(exact) < 0.07  # Plain rounding gives 0.23.


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_rounded_model_scores_and_generates_much_as_the_exact_one(
    trained_run, text_file, precision
):
    exact, rounded = (quillax.load(trained_run[0], each) for each in ("float32", precision))
    losses = [model.evaluate(text_file).loss for model in (exact, rounded)]
    assert 0 < abs(losses[1] / losses[0] - 1) < 0.01
    texts = [m.generate(["the quic", "slo"], temperature=0, max_tokens=3) for m in (exact, rounded)]
    assert texts[0] == texts[1]
