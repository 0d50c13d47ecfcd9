"""Matrix products over the last two axes. By default `a @ b.T`, so weights are [out, in]."""

import functools
from typing import Literal, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array

Form = Literal["mk,nk", "mk,kn", "km,kn"]
"""The operands' axes. The result's are always m and n."""

FEW_ROWS = 32


class Matmul(Protocol):
    def __call__(self, a: Array, b: Array, /, form: Form = "mk,nk") -> Array: ...


def _product(
    a: Array, b: Array, form: Form, result: jax.typing.DTypeLike, precision: str | None = None
) -> Array:
    spec = "...{},...{}->...mn".format(*form.split(","))
    return jnp.einsum(spec, a, b, preferred_element_type=result, precision=precision)


def float32(a: Array, b: Array, form: Form = "mk,nk") -> Array:
    """The reference. Accelerators round the inputs unless asked for the highest precision."""
    return _product(a.astype(jnp.float32), b.astype(jnp.float32), form, jnp.float32, "highest")


def float32_on_cpu(a: Array, b: Array, form: Form = "mk,nk") -> Array:
    """A CPU never rounds, and asking for the highest precision halves its speed on one row."""
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    if form != "mk,nk" or a.ndim > 2 or not len(a) <= FEW_ROWS < len(b):
        return _product(a, b, form, jnp.float32)
    # XLA repacks the right operand on every call, so the weights go on the left. A single column
    # would take a slower kernel.
    columns = jax.lax.optimization_barrier(jnp.tile(a.T, 2) if len(a) == 1 else a.T)
    return jax.lax.optimization_barrier(b @ columns).T[: len(a)]


def streamed(a: Array, b: Array) -> Array:
    """`a @ b.T` for one row on a CPU, in float32.

    XLA's product repacks `b` on every call. With the options for decoding, this is instead one loop
    that reads each weight once, and widens it in a register.
    """
    # Tied to `a`, or the widening would be moved out of the decoding loop.
    a, b = jax.lax.optimization_barrier((a.astype(jnp.float32), b))
    return jax.lax.optimization_barrier(jnp.sum(b.astype(jnp.float32) * a, axis=1))[None]


def by_cache(a: Array, cache: Array) -> Array:
    """`a @ cache` in the cache's type. It is too large to convert or copy for every token."""
    a = jax.lax.optimization_barrier(a.astype(cache.dtype))
    return _product(a, cache, "mk,kn", jnp.float32, "highest" if a.dtype == jnp.float32 else None)


def integers(a: Array, b: Array) -> Array:
    return _product(a, b, "mk,nk", jnp.int32)


def bfloat16(
    a: Array, b: Array, form: Form = "mk,nk", result: jax.typing.DTypeLike = jnp.bfloat16
) -> Array:
    return _product(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), form, result)


def bfloat16_on_cpu(a: Array, b: Array, form: Form = "mk,nk") -> Array:
    """XLA's CPU back end is fast only for bfloat16 x bfloat16 -> float32."""
    b = b if b.dtype == jnp.bfloat16 else b.astype(jnp.float32)
    return _widening(a.astype(jnp.float32), b, form)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _widening(a: Array, b: Array, form: Form) -> Array:
    return _widening_forward(a, b, form)[0]


def _widening_forward(a: Array, b: Array, form: Form) -> tuple[Array, tuple[Array, Array, Array]]:
    # The empty array carries b's type to the backward pass.
    saved = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), jnp.zeros(0, b.dtype)
    return _cpu_product(*saved[:2], form), saved


def _widening_backward(
    form: Form, saved: tuple[Array, Array, Array], slope: Array
) -> tuple[Array, Array]:
    # Autodiff would make both of these float32 products, and so would XLA if an operand were
    # transposed first.
    (a, b, like_b), slope = saved, slope.astype(jnp.bfloat16)
    if form == "mk,nk":
        by_a, by_b = _cpu_product(slope, b, "mk,kn"), _cpu_product(slope, a, "km,kn")
    elif form == "mk,kn":
        by_a, by_b = _cpu_product(slope, b, "mk,nk"), _cpu_product(a, slope, "km,kn")
    else:
        by_a, by_b = _cpu_product(b, slope, "mk,nk"), _cpu_product(a, slope, "mk,kn")
    return by_a, by_b.astype(like_b.dtype)


_widening.defvjp(_widening_forward, _widening_backward)


def _cpu_product(a: Array, b: Array, form: Form) -> Array:
    if form != "km,kn" and a.shape[-2] == 1:  # One row is up to ten times slower than two.
        return _cpu_product(jnp.concatenate([a, a], axis=-2), b, form)[..., :1, :]
    return _product(a, b, form, jnp.float32)
