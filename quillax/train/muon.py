"""Muon (Jordan et al. 2024): momentum, with each update orthogonalised by Newton-Schulz.

Unlike `optax.contrib.scale_by_muon`, it iterates in the model's precision, in fewer steps, and with
the matrices divided among the devices.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from quillax import sharding
from quillax.model import Kernels

type Matrices = Float[Array, "count rows columns"]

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


def orthogonalized(x: Matrices, kernels: Kernels) -> Matrices:
    """Newton-Schulz: X <- aX + b(XX^T)X + c(XX^T)^2 X pushes every singular value towards 1."""
    is_tall = (
        x.shape[1] > x.shape[2]
    )  # Then X^T X is the smaller Gram matrix, and goes on the right.

    def iterate(x: Matrices, step: tuple[Array, Array]) -> tuple[Matrices, None]:
        (a, b, c), is_first = step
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
    is_first = jnp.arange(len(steps)) == 0
    return jax.lax.scan(iterate, x, (jnp.array(steps), is_first))[0]


def orthogonalized_on_mesh(stack: Matrices, placed: PartitionSpec, kernels: Kernels) -> Matrices:
    """An all-to-all gathers each matrix on one device, and another shards its result again."""
    mesh = kernels.mesh
    if mesh is None or mesh.size == 1:
        return orthogonalized(stack, kernels)
    sharded = [(axis, name) for axis, name in enumerate(placed) if name and mesh.shape[name] > 1]
    replicated = tuple(name for name in mesh.axis_names if name not in placed)
    shards = math.prod(mesh.shape[name] for _, name in sharded)
    replicas = mesh.size // shards

    def on_device(x: Matrices) -> Matrices:
        count = len(x)
        x = jnp.pad(x, ((0, -count % shards), (0, 0), (0, 0)))
        for axis, name in sharded:
            x = jax.lax.all_to_all(x, name, 0, axis, tiled=True)
        # Replicas hold the same matrices, so they divide them up and all-reduce the results.
        per_replica = math.ceil(len(x) / replicas)
        own = jax.lax.axis_index(replicated) * per_replica + jnp.arange(per_replica)
        done = orthogonalized(x.at[own].get(mode="fill", fill_value=0), kernels)
        x = jax.lax.psum(jnp.zeros_like(x).at[own].set(done, mode="drop"), replicated)
        for axis, name in reversed(sharded):
            x = jax.lax.all_to_all(x, name, axis, 0, tiled=True)
        return x[:count]

    return sharding.per_device(on_device, mesh, placed, placed)(stack)
