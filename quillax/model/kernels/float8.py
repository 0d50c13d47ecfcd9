"""Matmuls in 8-bit floats, for training. Each tensor is scaled by its largest value."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class _Scaled(NamedTuple):
    values: Array
    scale: Array

    @classmethod
    def of(cls, x: Array, dtype: jax.typing.DTypeLike) -> "_Scaled":
        x = x.astype(jnp.float32)
        largest = float(jnp.finfo(dtype).max)
        # Rounded now, since it is applied in bfloat16.
        scale = (jnp.maximum(jnp.abs(x).max(), 1e-30) / largest).astype(jnp.bfloat16)
        scaled = x * (1 / scale.astype(jnp.float32))
        return cls(scaled.clip(-largest, largest).astype(dtype), scale)


def _matmul(spec: str, a: _Scaled, b: _Scaled, precision: str | None = None) -> Array:
    # XLA turns a matmul of two upcast, scaled operands into one float8 cuBLASLt call.
    left, right = (each.values.astype(jnp.bfloat16) * each.scale for each in (a, b))
    return jnp.einsum(spec, left, right, precision=precision)


def linear(x: Float[Array, "m k"], weight: Float[Array, "n k"]) -> Float[Array, "m n"]:
    return _linear_bfloat16(x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16))


@jax.custom_vjp
def _linear_bfloat16(x: Array, weight: Array) -> Array:
    return _forward(x, weight)[0]


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[_Scaled, _Scaled]]:
    saved = _Scaled.of(x, jnp.float8_e4m3fn), _Scaled.of(weight, jnp.float8_e4m3fn)
    return _matmul("mk,nk->mn", *saved), saved


def _backward(saved: tuple[_Scaled, _Scaled], gradient: Array) -> tuple[Array, Array]:
    # Gradients need range more than they need digits.
    x, weight = saved
    dy = _Scaled.of(gradient, jnp.float8_e5m2)
    # "highest" turns off cuBLASLt's fast accumulation, which is lossy in a sum over all tokens.
    return _matmul("mn,nk->mk", dy, weight), _matmul("mn,mk->nk", dy, x, "highest")


_linear_bfloat16.defvjp(_forward, _backward)
