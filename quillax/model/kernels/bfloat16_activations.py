"""The operations between matmuls, for activations that are stored in bfloat16.

Their cost is memory traffic. Each computes in float32, but reads, writes and saves for the backward
pass only bfloat16, where plain autodiff would save float32 intermediates.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from quillax.model.kernels.norm import Vector


def elementwise(function: Callable[..., Array], *inputs: Array) -> Array:
    """The backward pass recomputes `function` from its inputs."""

    @jax.checkpoint
    def in_float32(*inputs: Array) -> Array:
        return function(*(x.astype(jnp.float32) for x in inputs)).astype(jnp.bfloat16)

    return in_float32(*inputs)


@jax.custom_vjp
def add_bias(y: Array, bias: Vector) -> Array:
    """The matmul's epilogue adds it in bfloat16, but its gradient is summed in float32."""
    return y + bias.astype(y.dtype)


def _add_bias_forward(y: Array, bias: Vector) -> tuple[Array, None]:
    return add_bias(y, bias), None


def _add_bias_backward(_: None, dy: Array) -> tuple[Array, Vector]:
    return dy, _sum_of_rows(dy)


add_bias.defvjp(_add_bias_forward, _add_bias_backward)


class _NormResiduals(NamedTuple):
    x: Array
    mean: Array
    inverse_std: Array
    gain: Vector
    bias: Vector | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def norm(x: Array, gain: Vector, bias: Vector | None, epsilon: float) -> Array:
    """RMSNorm, or LayerNorm if there is a bias."""
    return _norm_forward(x, gain, bias, epsilon)[0]


def _norm_forward(
    x: Array, gain: Vector, bias: Vector | None, epsilon: float
) -> tuple[Array, _NormResiduals]:
    # Both moments come from one pass, whose rounding is far below that of `x` itself.
    x32 = x.astype(jnp.float32)
    mean = jnp.zeros(()) if bias is None else _row_mean(x32)
    variance = jnp.maximum(_row_mean(x32 * x32) - mean * mean, 0)
    inverse_std = jax.lax.rsqrt(variance + epsilon)
    y = (x32 - mean) * inverse_std * gain
    if bias is not None:
        y += bias
    return y.astype(x.dtype), _NormResiduals(x, mean, inverse_std, gain, bias)


def _norm_backward(
    epsilon: float, saved: _NormResiduals, dy: Array
) -> tuple[Array, Vector, Vector | None]:
    # Without the barrier, XLA would keep the forward pass's float32 values to use here.
    x, dy = jax.lax.optimization_barrier((saved.x, dy))
    normalised = (x.astype(jnp.float32) - saved.mean) * saved.inverse_std
    d_normalised = dy * saved.gain
    dx = d_normalised - normalised * _row_mean(d_normalised * normalised)
    d_bias = None
    if saved.bias is not None:
        dx -= _row_mean(d_normalised)
        d_bias = _sum_of_rows(dy)
    return (dx * saved.inverse_std).astype(x.dtype), _sum_of_rows(dy * normalised), d_bias


norm.defvjp(_norm_forward, _norm_backward)


def _row_mean(x: Array) -> Array:
    return x.mean(axis=-1, keepdims=True)


def _sum_of_rows(x: Array) -> Vector:
    return x.sum(axis=tuple(range(x.ndim - 1)), dtype=jnp.float32)
