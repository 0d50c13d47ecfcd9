"""Matrix products in 8-bit integers, for inference.

A few channels of a real model's activations are hundreds of times the rest, and would take the
whole range. So both sides are first turned by the same orthogonal matrix, which leaves the product
as it was and spreads each outlier over a block of channels (QuaRot; Ashkboos et al. 2024).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8

BLOCK = 64


class Quantized(NamedTuple):
    """A turned matrix, which is `values * scales[:, None]`."""

    values: Int8[Array, "rows inputs"]
    scales: Float[Array, " rows"]


def quantized(matrix: Float[Array, "rows inputs"]) -> Quantized:
    size = math.gcd(BLOCK, matrix.shape[1])
    hadamard = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) / size**0.5
    blocks = matrix.astype(jnp.float32).reshape(-1, size)
    turned = (blocks @ hadamard.astype(np.float32)).reshape(matrix.shape)
    scales = jnp.maximum(jnp.abs(turned).max(axis=1) / 127, 1e-30)
    return Quantized(jnp.round(turned / scales[:, None]).astype(jnp.int8), scales)


def product(
    x: Float[Array, "rows inputs"], weight: Quantized, matmul: Callable[[Array, Array], Array]
) -> Float[Array, "rows outputs"]:
    """Each row has its own scale, so it does not depend on the others."""
    values, scales = quantized(x)
    return matmul(values, weight.values) * scales[:, None] * weight.scales
