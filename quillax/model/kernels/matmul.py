"""Matrix products. Each is `a @ b.T` over the last two axes, so weights are [out, in]."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Matmul = Callable[[Array, Array], Array]

FEW_ROWS = 32


def _product(a: Array, b: Array, result: jax.typing.DTypeLike) -> Array:
    return jnp.einsum("...mk,...nk->...mn", a, b, preferred_element_type=result)


def float32(a: Float[Array, "*b m k"], b: Float[Array, "*b n k"]) -> Float[Array, "*b m n"]:
    """The reference. Accelerators round the inputs unless asked for the highest precision."""
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.einsum("...mk,...nk->...mn", a, b, precision="highest")


def float32_on_cpu(a: Array, b: Array) -> Array:
    """A CPU never rounds, and asking for the highest precision halves its speed on one row."""
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    if a.ndim > 2 or not len(a) <= FEW_ROWS < len(b):
        return _product(a, b, jnp.float32)
    # XLA repacks the right operand on every call, so the weights go on the left. A single column
    # would take a slower kernel.
    columns = jax.lax.optimization_barrier(jnp.tile(a.T, 2) if len(a) == 1 else a.T)
    return jax.lax.optimization_barrier(b @ columns).T[: len(a)]


def untransposed(a: Array, b: Array) -> Array:
    """`a @ b` in `b`'s type. A cache is too large to transpose for every token."""
    precision = "highest" if b.dtype == jnp.float32 else None
    a = jax.lax.optimization_barrier(a.astype(b.dtype))
    return jnp.matmul(a, b, precision=precision, preferred_element_type=jnp.float32)


def bfloat16(a: Array, b: Array, result: jax.typing.DTypeLike = jnp.bfloat16) -> Array:
    return _product(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), result)


def bfloat16_on_cpu(a: Array, b: Array) -> Array:
    """XLA's CPU back end is fast only for bfloat16 x bfloat16 -> float32."""
    return _widening(a.astype(jnp.float32), b if b.dtype == jnp.bfloat16 else b.astype(jnp.float32))


@jax.custom_vjp
def _widening(a: Array, b: Array) -> Array:
    return _widening_forward(a, b)[0]


def _widening_forward(a: Array, b: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    # The empty array carries b's type to the backward pass.
    saved = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), jnp.zeros(0, b.dtype)
    return _cpu_product(*saved[:2]), saved


def _widening_backward(saved: tuple[Array, Array, Array], gradient: Array) -> tuple[Array, Array]:
    # Left to autodiff, the float32 gradient would make both of these float32 products.
    a, b, like_b = saved
    gradient = gradient.astype(jnp.bfloat16)
    return _cpu_product(gradient, b.mT), _cpu_product(gradient.mT, a.mT).astype(like_b.dtype)


_widening.defvjp(_widening_forward, _widening_backward)


def _cpu_product(a: Array, b: Array) -> Array:
    rows = a.shape[-2]
    if rows == 1:  # Up to JAX 0.12.0, one row is ten times slower than two.
        a = jnp.concatenate([a, a], axis=-2)
    if jax.__version_info__ >= (0, 12, 2):
        return _product(a, b, jnp.float32)[..., :rows, :]
    # Earlier versions fail at run time if a transpose is folded into the product, or if it has
    # several batch axes.
    batch = a.shape[:-2]
    if batch:
        a, b = a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:])
    a, b = jax.lax.optimization_barrier((a, b))
    product = _product(a, b, jnp.float32)
    return jax.lax.optimization_barrier(product).reshape(*batch, -1, b.shape[-2])[..., :rows, :]
