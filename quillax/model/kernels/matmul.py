"""Matmuls over the last two axes. By default `a @ b.T`, so weights are [out, in]."""

import functools
from typing import Literal, Protocol, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

Form = Literal["mk,nk", "mk,kn", "km,kn"]
"""The operands' axes. The result's are always m and n."""

FEW_ROWS = 32
"""Up to this many rows, a matmul's main cost on a CPU is reading the weights."""


class Matmul(Protocol):
    def __call__(self, a: Array, b: Array, /, form: Form = "mk,nk") -> Array: ...


def einsum(spec: str, a: Array, b: Array, matmul: Matmul) -> Array:
    """`jnp.einsum` through one of the kernels below, for a matmul with leading batch axes."""
    left, right, result = spec.replace("->", ",").split(",")
    # Rename the last two axes as in `Form`: "bhqd,bhkd->bhqk" becomes "mk,nk".
    roles = {result[-2]: "m", result[-1]: "n"}
    form = ",".join("".join(roles.get(axis, "k") for axis in axes[-2:]) for axes in (left, right))
    return matmul(a, b, cast(Form, form))


def _matmul(
    a: Array, b: Array, form: Form, result_dtype: jax.typing.DTypeLike, precision: str | None = None
) -> Array:
    spec = "...{},...{}->...mn".format(*form.split(","))
    return jnp.einsum(spec, a, b, preferred_element_type=result_dtype, precision=precision)


def float32(a: Array, b: Array, form: Form = "mk,nk") -> Array:
    """The reference. Accelerators round the inputs unless asked for the highest precision."""
    return _matmul(a.astype(jnp.float32), b.astype(jnp.float32), form, jnp.float32, "highest")


def float32_on_cpu(a: Array, b: Array, form: Form = "mk,nk") -> Array:
    """A CPU needs no `precision="highest"`, which would halve its speed on one row."""
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    is_skinny = form == "mk,nk" and a.ndim <= 2 and len(a) <= FEW_ROWS < len(b)
    if not is_skinny:
        return _matmul(a, b, form, jnp.float32)
    # XLA repacks the right operand on every call, so the weights go on the left. A single column
    # would take a slower kernel.
    columns = jax.lax.optimization_barrier(jnp.tile(a.T, 2) if len(a) == 1 else a.T)
    return jax.lax.optimization_barrier(b @ columns).T[: len(a)]


def matvec_on_cpu(a: Array, b: Array) -> Array:
    """`a @ b.T` for one row on a CPU, in float32.

    XLA's matmul repacks `b` on every call. With the options for decoding, this is instead one loop
    that reads each weight once, and converts it in a register.
    """
    # One barrier holds both, or XLA would hoist the conversion of `b` out of the decoding loop.
    a, b = jax.lax.optimization_barrier((a.astype(jnp.float32), b))
    return jax.lax.optimization_barrier(jnp.sum(b.astype(jnp.float32) * a, axis=1))[None]


def in_cache_dtype(a: Array, cache: Array, form: Form = "mk,nk") -> Array:
    """A matmul in the KV cache's own type, since the cache is too large to convert at each step."""
    a = jax.lax.optimization_barrier(a.astype(cache.dtype))
    return _matmul(a, cache, form, jnp.float32, "highest" if a.dtype == jnp.float32 else None)


def int8(a: Array, b: Array) -> Array:
    return _matmul(a, b, "mk,nk", jnp.int32)


def bfloat16(
    a: Array, b: Array, form: Form = "mk,nk", result_dtype: jax.typing.DTypeLike = jnp.bfloat16
) -> Array:
    return _matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), form, result_dtype)


def bfloat16_on_cpu(a: Array, b: Array, form: Form = "mk,nk") -> Array:
    """XLA's CPU back end is fast only for bfloat16 x bfloat16 -> float32."""
    b = b if b.dtype == jnp.bfloat16 else b.astype(jnp.float32)
    return _bfloat16_to_float32(a.astype(jnp.float32), b, form)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _bfloat16_to_float32(a: Array, b: Array, form: Form) -> Array:
    return _bfloat16_to_float32_forward(a, b, form)[0]


def _bfloat16_to_float32_forward(
    a: Array, b: Array, form: Form
) -> tuple[Array, tuple[Array, Array, Array]]:
    # The empty array carries b's type to the backward pass.
    saved = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), jnp.zeros(0, b.dtype)
    return _cpu_matmul(*saved[:2], form), saved


def _bfloat16_to_float32_backward(
    form: Form, saved: tuple[Array, Array, Array], dy: Array
) -> tuple[Array, Array]:
    # Autodiff would make both of these float32 matmuls, and so would XLA if an operand were
    # transposed first.
    a, b, b_dtype_carrier = saved
    dy = dy.astype(jnp.bfloat16)
    if form == "mk,nk":
        da, db = _cpu_matmul(dy, b, "mk,kn"), _cpu_matmul(dy, a, "km,kn")
    elif form == "mk,kn":
        da, db = _cpu_matmul(dy, b, "mk,nk"), _cpu_matmul(a, dy, "km,kn")
    else:
        da, db = _cpu_matmul(b, dy, "mk,nk"), _cpu_matmul(a, dy, "mk,kn")
    return da, db.astype(b_dtype_carrier.dtype)


_bfloat16_to_float32.defvjp(_bfloat16_to_float32_forward, _bfloat16_to_float32_backward)


def _cpu_matmul(a: Array, b: Array, form: Form) -> Array:
    if form != "km,kn" and a.shape[-2] == 1:  # One row is up to ten times slower than two.
        return _cpu_matmul(jnp.concatenate([a, a], axis=-2), b, form)[..., :1, :]
    return _matmul(a, b, form, jnp.float32)
