"""Each target's log-probability under a linear head, without holding all the logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from quillax.model.kernels.cross_entropy import (
    Head,
    Hidden,
    LossOptions,
    Targets,
    in_chunks,
    own_ids,
)


def partial_terms(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Float[Array, " tokens"], Float[Array, " tokens"]]:
    """The target's logit and the logsumexp, each over this device's part of the vocabulary.

    The backward pass recomputes a chunk's logits, since each token has a gradient of its own.
    """
    ids = own_ids(head, options)

    @jax.checkpoint
    def terms(chunk: tuple[Hidden, Targets]) -> tuple[Array, Array]:
        logits = options.matmul(chunk[0], head)
        picked = jnp.sum(logits, axis=1, where=ids == chunk[1][:, None])
        return picked, jax.nn.logsumexp(jnp.where(ids < options.vocab_size, logits, -1e30), axis=1)

    picked, normaliser = jax.lax.map(terms, in_chunks(hidden, head, targets, options))
    return picked.ravel()[: len(hidden)], normaliser.ravel()[: len(hidden)]
