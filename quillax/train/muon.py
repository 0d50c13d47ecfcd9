"""Muon (Jordan et al. 2024): momentum, with each matrix's update made orthogonal.

This computes what `optax.contrib.scale_by_muon` does, but in the model's precision and with the
matrices shared out among the devices.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from quillax import sharding
from quillax.model import Kernels

Stack = Float[Array, "layers outputs inputs"]

NEWTON_SCHULZ_STEPS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def orthogonalized(x: Stack, kernels: Kernels) -> Stack:
    """Push every singular value towards 1 by iterating X <- aX + b(XX^T)X + c(XX^T)^2 X."""
    if x.shape[1] > x.shape[2]:
        return orthogonalized(x.mT, kernels).mT
    a, b, c = COEFFICIENTS

    def iterate(_: int, x: Stack) -> Stack:
        gram = kernels.matmul(x, x)
        return a * x + kernels.matmul(b * gram + c * kernels.matmul(gram, gram), x.mT)

    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-12
    return jax.lax.fori_loop(0, NEWTON_SCHULZ_STEPS, iterate, x)


def orthogonalized_on_mesh(stack: Stack, placed: PartitionSpec, kernels: Kernels) -> Stack:
    """Each matrix goes whole to one device, and its result comes back in pieces."""
    mesh = kernels.mesh
    if mesh is None or mesh.size == 1:
        return orthogonalized(stack, kernels)
    cuts = [(axis, name) for axis, name in enumerate(placed) if name and mesh.shape[name] > 1]
    copies = tuple(name for name in mesh.axis_names if name not in placed)
    pieces = math.prod(mesh.shape[name] for _, name in cuts)
    copy_count = mesh.size // pieces

    def on_device(x: Stack) -> Stack:
        layers = len(x)
        x = jnp.pad(x, ((0, -layers % pieces), (0, 0), (0, 0)))
        for axis, name in cuts:
            x = jax.lax.all_to_all(x, name, 0, axis, tiled=True)
        # Devices that hold the same matrices take a share each.
        share = -(-len(x) // copy_count)
        own = jax.lax.axis_index(copies) * share + jnp.arange(share)
        done = orthogonalized(x.at[own].get(mode="fill", fill_value=0), kernels)
        x = jax.lax.psum(jnp.zeros_like(x).at[own].set(done, mode="drop"), copies)
        for axis, name in reversed(cuts):
            x = jax.lax.all_to_all(x, name, axis, 0, tiled=True)
        return x[:layers]

    return sharding.per_device(on_device, mesh, placed, placed)(stack)
