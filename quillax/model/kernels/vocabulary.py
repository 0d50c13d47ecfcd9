"""The embedding look-up and the head's losses, with the vocabulary split over devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from quillax import sharding
from quillax.batch import UNSCORED
from quillax.model.kernels import cross_entropy
from quillax.model.kernels.cross_entropy import Head, LossOptions
from quillax.model.kernels.log_probabilities import target_logit_and_logsumexp
from quillax.sharding import AnyMesh

Hidden = Float[Array, "batch sequence width"]
Ids = Int[Array, "batch sequence"]


def mesh_axis(mesh: AnyMesh | None) -> str | tuple[str, ...] | None:
    """The mesh axis that splits the vocabulary, if one does."""
    is_split = mesh is not None and sharding.shards(mesh, "vocabulary") > 1
    return sharding.PLACEMENT["vocabulary"] if is_split else None


def lookup(table: Float[Array, "vocabulary width"], ids: Ids, mesh: AnyMesh | None) -> Hidden:
    """`table[ids]`. Left to itself, the compiler would gather the whole batch on every device."""
    axis = mesh_axis(mesh)

    def rows(table: Array, ids: Array) -> Array:
        if axis is None:
            return table[ids]
        # An id in another device's shard gives zeros, so the sum over devices is its embedding.
        local = table.at[ids - jax.lax.axis_index(axis) * len(table)]
        embeddings = local.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jax.lax.psum_scatter(embeddings, axis, scatter_dimension=2, tiled=True)

    inputs = sharding.spec("vocabulary"), sharding.spec("batch", "sequence")
    outputs = sharding.spec("batch", "sequence", "features")
    return sharding.per_device(rows, mesh, inputs, outputs)(table, ids)


def summed_cross_entropy(
    hidden: Hidden, head: Head, targets: Ids, options: LossOptions, mesh: AnyMesh | None
) -> Array:
    def total(hidden: Array, head: Array, targets: Array) -> Array:
        hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
        if options.is_sparse:
            scored_first = jnp.argsort(targets == UNSCORED)
            hidden, targets = hidden[scored_first], targets[scored_first]
        # One sum for each shard of the batch, the sequence and the vocabulary.
        return cross_entropy.chunked(hidden, head, targets, options).reshape(1, 1, 1)

    return _per_shard(total, mesh)(hidden, head, targets).sum()


def log_probabilities(
    hidden: Hidden, head: Head, targets: Ids, options: LossOptions, mesh: AnyMesh | None
) -> Float[Array, "batch sequence"]:
    def terms(hidden: Array, head: Array, targets: Array) -> tuple[Array, ...]:
        tokens = hidden.reshape(-1, hidden.shape[-1])
        results = target_logit_and_logsumexp(tokens, head, targets.ravel(), options)
        return tuple(term.reshape(*targets.shape, 1) for term in results)

    # The last axis of each has an entry for each shard of the vocabulary.
    target_logits, logsumexps = _per_shard(terms, mesh)(hidden, head, targets)
    values = target_logits.sum(axis=2) - jax.nn.logsumexp(logsumexps, axis=2)
    return jnp.where(targets == UNSCORED, 0, values)


def _per_shard(function: Callable[..., Any], mesh: AnyMesh | None) -> Callable[..., Any]:
    """Run a function of hidden states, the head and targets on each device's own shard."""
    tokens, head = sharding.spec("batch", "sequence"), sharding.spec("vocabulary")
    results = sharding.spec("batch", "sequence", "vocabulary")
    return sharding.per_device(function, mesh, (tokens, head, tokens), results)
