"""RMSNorm and LayerNorm over the last axis, in float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Vector = Float[Array, " channels"]


def unit_rms(x: Array, epsilon: float) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def reference(x: Array, gain: Vector, bias: Vector | None, epsilon: float) -> Array:
    """RMSNorm, or LayerNorm if there is a bias."""
    x = x.astype(jnp.float32)
    if bias is None:
        return unit_rms(x, epsilon) * gain
    return unit_rms(x - x.mean(axis=-1, keepdims=True), epsilon) * gain + bias
