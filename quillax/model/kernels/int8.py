"""Matmuls in 8-bit integers, for inference.

A few channels of a real model's activations are hundreds of times the rest, and would take the
whole range. So both sides are first rotated by the same orthogonal matrix, which leaves the result
as it was and spreads each outlier over a block of channels (QuaRot; Ashkboos et al. 2024).
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8

from quillax.model.kernels import matmul

BLOCK = 64


class Quantized(NamedTuple):
    """A rotated matrix, which is `values * scales[:, None]`."""

    values: Int8[Array, "rows inputs"]
    scales: Float[Array, " rows"]


def _hadamard(channels: int, xp: ModuleType) -> Float[Array, "block block"]:
    """The rotation of one block. `xp` is `np` for a constant, or `jnp` to compute it."""
    size = math.gcd(BLOCK, channels)
    index = xp.arange(size)
    # Sylvester's construction: entry (i, j) is negative if i & j has an odd number of set bits.
    is_negative = xp.bitwise_count(index[:, None] & index) % 2
    return xp.where(is_negative, -(size**-0.5), size**-0.5).astype(np.float32)


def quantized(matrix: Float[Array, "rows inputs"]) -> Quantized:
    hadamard = _hadamard(matrix.shape[1], np)
    blocks = matrix.astype(jnp.float32).reshape(-1, len(hadamard))
    rotated = (blocks @ hadamard).reshape(matrix.shape)
    scales = jnp.maximum(jnp.abs(rotated).max(axis=1) / 127, 1e-30)
    return Quantized(jnp.round(rotated / scales[:, None]).astype(jnp.int8), scales)


def weight_only_linear(
    x: Float[Array, "rows inputs"], weight: Quantized
) -> Float[Array, "rows outputs"]:
    """`x` stays in bfloat16, since on a GPU quantizing it would take three more kernels."""
    # The rotation is a multiply and sum rather than a matmul, and its matrix is computed rather
    # than a constant. It then fuses with the norm before it, and XLA computes it once for the
    # queries, keys and values.
    hadamard = _hadamard(x.shape[1], jnp)
    rotated = jnp.sum(x.reshape(-1, 1, len(hadamard)) * hadamard, axis=2).reshape(x.shape)
    return matmul.bfloat16(rotated, weight.values, result_dtype=jnp.float32) * weight.scales


def linear(
    x: Float[Array, "rows inputs"], weight: Quantized, multiply: Callable[[Array, Array], Array]
) -> Float[Array, "rows outputs"]:
    """Each row has its own scale, so it does not depend on the others."""
    values, scales = quantized(x)
    return multiply(values, weight.values) * scales[:, None] * weight.scales
