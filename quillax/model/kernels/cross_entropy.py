"""Summed cross-entropy of a linear head, a chunk of tokens at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from quillax.batch import UNSCORED
from quillax.model.kernels.matmul import Matmul

Hidden = Float[Array, "tokens width"]
Head = Float[Array, "padded_vocabulary width"]
Targets = Int[Array, "tokens"]


class Recipe(NamedTuple):
    vocab_size: int
    matmul: Matmul
    logits_per_chunk: int
    vocabulary_axis: Any = None
    """Under `shard_map`, the mesh axis that splits the head. Each device returns its share."""
    is_sparse: bool = False
    """Many tokens may be unscored, and the scored ones come first."""
    smoothing: float = 0.0
    """The share of each target that is spread evenly over the vocabulary."""


def reference(hidden: Hidden, head: Head, targets: Targets, recipe: Recipe) -> Array:
    """The sum of -log softmax(logits)[target], from the full logits."""
    log_probabilities = jax.nn.log_softmax(recipe.matmul(hidden, head[: recipe.vocab_size]))
    picked = jnp.take_along_axis(log_probabilities, targets[:, None], axis=1)[:, 0]
    picked += recipe.smoothing * (log_probabilities.mean(axis=1) - picked)
    return -jnp.sum(picked, where=targets != UNSCORED)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def chunked(hidden: Hidden, head: Head, targets: Targets, recipe: Recipe) -> Array:
    """The same sum, holding only `recipe.logits_per_chunk` logits at once."""

    def add(total: Array, chunk: tuple[Hidden, Targets]) -> tuple[Array, None]:
        return total + _loss_and_slope(chunk[0], head, chunk[1], recipe)[0], None

    return _over_chunks(add, jnp.zeros(()), hidden, head, targets, recipe)[0]


def _forward(hidden: Hidden, head: Head, targets: Targets, recipe: Recipe) -> tuple[Array, Any]:
    # Both gradients are taken while a chunk's logits are at hand, so none is computed twice.
    def add(sums: tuple[Array, Array], chunk: tuple[Hidden, Targets]) -> tuple[Any, Array]:
        loss, slope = _loss_and_slope(chunk[0], head, chunk[1], recipe)
        sums = sums[0] + loss, sums[1] + recipe.matmul(slope, chunk[0], "km,kn")
        return sums, recipe.matmul(slope, head, "mk,kn")

    zeros = jnp.zeros(()), jnp.zeros(head.shape)
    (loss, d_head), d_hidden = _over_chunks(add, zeros, hidden, head, targets, recipe)
    d_hidden = d_hidden.reshape(-1, hidden.shape[1])[: len(hidden)]
    return loss, (d_hidden.astype(hidden.dtype), d_head.astype(head.dtype))


def _backward(recipe: Recipe, slopes: tuple[Array, Array], scale: Array) -> tuple[Any, ...]:
    return *((slope * scale).astype(slope.dtype) for slope in slopes), None


chunked.defvjp(_forward, _backward)


def _loss_and_slope(
    hidden: Hidden, head: Head, targets: Targets, recipe: Recipe
) -> tuple[Array, Array]:
    """The summed loss, and its derivative by the logits: softmax - one_hot."""
    axis = recipe.vocabulary_axis or ()
    first = jax.lax.axis_index(axis) * _rows(head) if axis else 0
    columns, targets = first + jnp.arange(_rows(head)), targets[:, None]
    logits = recipe.matmul(hidden, head)
    if axis or recipe.vocab_size < _rows(head):
        logits = jnp.where(columns < recipe.vocab_size, logits, -1e30)
    logits -= jax.lax.pmax(logits.max(axis=1, keepdims=True), axis)
    odds = jnp.exp(logits)
    total = jax.lax.psum(odds.sum(axis=1, keepdims=True), axis)
    is_here = (targets >= first) & (targets < first + _rows(head))
    losses = jnp.log(total) - jnp.take_along_axis(logits, targets - first, axis=1, mode="clip")
    loss, slope = jnp.sum(losses, where=is_here), odds / total - (columns == targets)
    if recipe.smoothing:
        moved = (columns == targets) - (columns < recipe.vocab_size) / recipe.vocab_size
        moved *= recipe.smoothing * (targets != UNSCORED)
        loss, slope = loss + jnp.sum(moved * (logits - jnp.log(total))), slope + moved
    return loss, jnp.where(targets != UNSCORED, slope, 0)


def _rows(head: Any) -> int:
    """Of a plain or a quantized head."""
    return len(jax.tree.leaves(head)[0])


def _over_chunks(
    add: Callable[..., Any],
    start: Any,
    hidden: Hidden,
    head: Head,
    targets: Targets,
    recipe: Recipe,
) -> Any:
    chunks = min(len(hidden), -(-len(hidden) * _rows(head) // recipe.logits_per_chunk))
    spare = -len(hidden) % chunks
    hidden = jnp.pad(hidden, ((0, spare), (0, 0))).reshape(chunks, -1, hidden.shape[1])
    targets = jnp.pad(targets, (0, spare), constant_values=UNSCORED).reshape(chunks, -1)

    def add_if_scored(sums: Any, chunk: tuple[Hidden, Targets]) -> Any:
        def skip(sums: Any, chunk: tuple[Hidden, Targets]) -> Any:
            return sums, jax.tree.map(jnp.zeros_like, jax.eval_shape(add, sums, chunk)[1])

        return jax.lax.cond(chunk[1][0] != UNSCORED, add, skip, sums, chunk)

    return jax.lax.scan(add_if_scored if recipe.is_sparse else add, start, (hidden, targets))
