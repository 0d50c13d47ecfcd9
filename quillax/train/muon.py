"""Muon (Jordan et al. 2024): momentum, with each matrix's update made orthogonal.

Unlike `optax.contrib.scale_by_muon`, it iterates in the model's precision, in fewer steps, and with
the matrices shared out among the devices.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from quillax import sharding
from quillax.model import Kernels

Stack = Float[Array, "layers outputs inputs"]

# Each step's polynomial is the one that comes nearest to 1 over the range that the step before
# leaves, as in Polar Express (Amsel et al. 2025), with 2% to spare at the top for rounding. Three
# steps bring singular values from 0.015 up to within 0.18 of 1, and four those from 0.004.
THREE_STEPS = (7.5738, -20.8915, 14.7576), (3.4359, -2.5776, 0.5208), (2.387, -1.6954, 0.3976)
FOUR_STEPS = (
    (7.5738, -20.8915, 14.7576),
    (4.0969, -3.3066, 0.6834),
    (3.362, -2.4965, 0.5028),
    (2.3317, -1.6495, 0.3931),
)
LARGEST_FOR_THREE = 384


def orthogonalized(x: Stack, kernels: Kernels) -> Stack:
    """Push every singular value towards 1 by iterating X <- aX + b(XX^T)X + c(XX^T)^2 X."""
    is_tall = x.shape[1] > x.shape[2]  # Then X^T X is the smaller product, and goes on the right.

    def iterate(x: Stack, step: Array) -> tuple[Stack, None]:
        a, b, c, is_first = step
        gram = kernels.matmul(x, x, "km,kn" if is_tall else "mk,nk", float32_result=True)
        square = kernels.matmul(gram, gram, float32_result=True)
        # This bounds the largest singular value far more tightly than the norm of X does.
        bound = jnp.linalg.norm(square, axis=(1, 2), keepdims=True) ** 0.25 + 1e-6
        scale = jnp.where(is_first, 1 / bound, 1)
        polynomial = b * scale**3 * gram + c * scale**5 * square
        left, right = (x, polynomial) if is_tall else (polynomial, x)
        return a * scale * x + kernels.matmul(left, right, "mk,kn"), None

    steps = THREE_STEPS if min(x.shape[1:]) <= LARGEST_FOR_THREE else FOUR_STEPS
    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-12
    return jax.lax.scan(iterate, x, jnp.array([(*step, not n) for n, step in enumerate(steps)]))[0]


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
