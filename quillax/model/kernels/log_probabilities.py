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
    shard_token_ids,
)


def target_logit_and_logsumexp(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Float[Array, " tokens"], Float[Array, " tokens"]]:
    """The target's logit and the logsumexp, each over this device's part of the vocabulary.

    The backward pass recomputes each chunk's logits. Each token's upstream gradient is unknown
    until then, so the head's gradient cannot be summed in the forward pass, as the loss's is.
    """
    ids = shard_token_ids(head, options)

    @jax.checkpoint
    def terms(chunk: tuple[Hidden, Targets]) -> tuple[Array, Array]:
        chunk_hidden, chunk_targets = chunk
        logits = options.matmul(chunk_hidden, head)
        target_logit = jnp.sum(logits, axis=1, where=ids == chunk_targets[:, None])
        return target_logit, jax.nn.logsumexp(
            jnp.where(ids < options.vocab_size, logits, -1e30), axis=1
        )

    target_logit, logsumexp = jax.lax.map(terms, in_chunks(hidden, head, targets, options))
    return target_logit.ravel()[: len(hidden)], logsumexp.ravel()[: len(hidden)]
