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

# (a, b, c) for each Newton-Schulz step, chosen as in Polar Express (Amsel et al. 2025): the minimax
# fit to 1 over the range of singular values that the previous step leaves, widened by 2% at the top
# for rounding. Three steps map [0.015, 1] to within 0.18 of 1, and four do that for [0.004, 1].
THREE_STEP_COEFFICIENTS = (
    (7.5738, -20.8915, 14.7576),
    (3.4359, -2.5776, 0.5208),
    (2.387, -1.6954, 0.3976),
)
FOUR_STEP_COEFFICIENTS = (
    (7.5738, -20.8915, 14.7576),
    (4.0969, -3.3066, 0.6834),
    (3.362, -2.4965, 0.5028),
    (2.3317, -1.6495, 0.3931),
)
MAX_SIZE_FOR_THREE_STEPS = 384  # Of a matrix's shorter side.


def orthogonalized(x: Matrices, kernels: Kernels) -> Matrices:
    """Newton-Schulz: X <- aX + b(XX^T)X + c(XX^T)^2 X pushes every singular value towards 1."""
    # A tall matrix uses X^T X, the smaller Gram matrix, which multiplies on the right.
    is_tall = x.shape[1] > x.shape[2]

    def iterate(x: Matrices, step: tuple[Array, Array]) -> tuple[Matrices, None]:
        (a, b, c), is_first = step
        gram = kernels.matmul(x, x, "km,kn" if is_tall else "mk,nk", float32_result=True)
        square = kernels.matmul(gram, gram, float32_result=True)
        # The singular values of `square` are those of X to the fourth power. So this bounds the
        # largest of X's, and far more tightly than the norm of X does.
        bound = jnp.linalg.norm(square, axis=(1, 2), keepdims=True) ** 0.25 + 1e-6
        # The first step takes X / bound. Scaling the coefficients saves recomputing the matmuls.
        scale = jnp.where(is_first, 1 / bound, 1)
        polynomial = b * scale**3 * gram + c * scale**5 * square
        left, right = (x, polynomial) if is_tall else (polynomial, x)
        return a * scale * x + kernels.matmul(left, right, "mk,kn"), None

    is_small = min(x.shape[1:]) <= MAX_SIZE_FOR_THREE_STEPS
    steps = THREE_STEP_COEFFICIENTS if is_small else FOUR_STEP_COEFFICIENTS
    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-12
    is_first = jnp.arange(len(steps)) == 0
    return jax.lax.scan(iterate, x, (jnp.array(steps), is_first))[0]


def orthogonalized_on_mesh(stack: Matrices, spec: PartitionSpec, kernels: Kernels) -> Matrices:
    """An all-to-all gathers each matrix on one device, and another shards its result again."""
    mesh = kernels.mesh
    if mesh is None or mesh.size == 1:
        return orthogonalized(stack, kernels)
    sharded = [(axis, name) for axis, name in enumerate(spec) if name and mesh.shape[name] > 1]
    replicated = tuple(name for name in mesh.axis_names if name not in spec)
    shards = math.prod(mesh.shape[name] for _, name in sharded)
    replicas = mesh.size // shards

    def on_device(x: Matrices) -> Matrices:
        count = len(x)
        padding = -count % shards  # Up to a multiple of `shards`.
        x = jnp.pad(x, ((0, padding), (0, 0), (0, 0)))
        for axis, name in sharded:
            x = jax.lax.all_to_all(x, name, 0, axis, tiled=True)
        # Replicas hold the same matrices, so they divide them up and all-reduce the results.
        per_replica = math.ceil(len(x) / replicas)
        local_indices = jax.lax.axis_index(replicated) * per_replica + jnp.arange(per_replica)
        results = orthogonalized(x.at[local_indices].get(mode="fill", fill_value=0), kernels)
        x = jax.lax.psum(jnp.zeros_like(x).at[local_indices].set(results, mode="drop"), replicated)
        for axis, name in reversed(sharded):
            x = jax.lax.all_to_all(x, name, axis, 0, tiled=True)
        return x[:count]

    return sharding.per_device(on_device, mesh, spec, spec)(stack)
