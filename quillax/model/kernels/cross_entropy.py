"""Summed cross-entropy of a linear head, a chunk of tokens at a time."""

import functools
import math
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
Chunk = tuple[Hidden, Targets]

MAX_SUM_EXP = 1e26
"""A sum of exponentials that still leaves room in float32 for the matmuls that follow."""


class LossOptions(NamedTuple):
    vocab_size: int
    matmul: Matmul
    logits_per_chunk: int
    vocabulary_axis: str | tuple[str, ...] | None = None
    """Under `shard_map`, the mesh axis that splits the head. The caller sums over its devices."""
    is_sparse: bool = False
    """Many tokens may be unscored, and the scored ones come first."""
    smoothing: float = 0.0
    """The share of each target that is spread evenly over the vocabulary."""
    single_pass: bool = False
    """In training, store the logits in 16 bits and read them once."""


def reference(hidden: Hidden, head: Head, targets: Targets, options: LossOptions) -> Array:
    """The sum of -log softmax(logits)[target], from the full logits."""
    log_probabilities = jax.nn.log_softmax(options.matmul(hidden, head[: options.vocab_size]))
    picked = jnp.take_along_axis(log_probabilities, targets[:, None], axis=1)[:, 0]
    picked += options.smoothing * (log_probabilities.mean(axis=1) - picked)
    return -jnp.sum(picked, where=targets != UNSCORED)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def chunked(hidden: Hidden, head: Head, targets: Targets, options: LossOptions) -> Array:
    """The same sum, holding only `options.logits_per_chunk` logits at once."""
    options = options._replace(single_pass=False)

    def accumulate(total: Array, chunk: Chunk) -> tuple[Array, None]:
        chunk_hidden, chunk_targets = chunk
        loss, _, _ = _chunk_loss(chunk_hidden, head, chunk_targets, options)
        return total + loss, None

    total, _ = _over_chunks(accumulate, jnp.zeros(()), hidden, head, targets, options)
    return total


def _forward(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Array, Any]:
    compute = functools.partial(_loss_and_gradients, hidden, head, targets)
    result = compute(options)
    if not options.single_pass:
        return result
    # The single pass shifts by the target's logit, so it overflows if a token's loss is above
    # log(MAX_SUM_EXP), about 60 nats. That is rare, so the batch is then redone the safe way.
    loss, _ = result
    is_finite = jnp.isfinite(jax.lax.psum(loss, options.vocabulary_axis or ()))
    safe = options._replace(single_pass=False, logits_per_chunk=options.logits_per_chunk // 2)
    return jax.lax.cond(is_finite, lambda: result, lambda: compute(safe))


def _backward(
    options: LossOptions, gradients: tuple[Array, Array], scale: Array
) -> tuple[Any, ...]:
    return *((gradient * scale).astype(gradient.dtype) for gradient in gradients), None


chunked.defvjp(_forward, _backward)


def _loss_and_gradients(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Array, tuple[Hidden, Head]]:
    """Both gradients are taken while a chunk's logits are at hand, so none is computed twice."""

    def accumulate(sums: tuple[Array, Array], chunk: Chunk) -> tuple[Any, Array]:
        loss_sum, d_head_sum = sums
        chunk_hidden, chunk_targets = chunk
        loss, d_logits, scales = _chunk_loss(chunk_hidden, head, chunk_targets, options)
        d_head = options.matmul(d_logits, scales * chunk_hidden, "km,kn")
        d_hidden = scales * options.matmul(d_logits, head, "mk,kn")
        return (loss_sum + loss, d_head_sum + d_head), d_hidden.astype(hidden.dtype)

    zeros = jnp.zeros(()), jnp.zeros(head.shape)
    (loss, d_head), d_hidden = _over_chunks(accumulate, zeros, hidden, head, targets, options)
    return loss, (d_hidden.reshape(-1, hidden.shape[1])[: len(hidden)], d_head.astype(head.dtype))


def _chunk_loss(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Array, Float[Array, "tokens padded_vocabulary"], Float[Array, "tokens 1"]]:
    """The summed loss, `d_logits` and `scales`, where d_logits * scales = softmax - one_hot.

    `scales` is 1 / sum(exp(logits)), which is cheaper to apply to the hidden states.
    """
    axis = options.vocabulary_axis or ()  # A collective over no axes does nothing.
    first_id = _first_id(head, options)
    targets = targets[:, None]
    ids = shard_token_ids(head, options)
    is_scored = targets != UNSCORED
    is_in_shard = (targets >= first_id) & (targets < first_id + _row_count(head))
    at_target = jnp.arange(len(targets))[:, None], targets - first_id

    if options.single_pass:  # float16 has eight times bfloat16's precision, and range enough.
        logits = hidden.astype(jnp.float16) @ head.astype(jnp.float16).T
    else:
        logits = options.matmul(hidden, head)
    target_logit = logits.at[at_target].get(mode="clip").astype(jnp.float32)
    target_logit = jax.lax.psum(jnp.where(is_in_shard, target_logit, 0), axis)
    logits = logits.astype(jnp.float32)
    if axis or options.vocab_size < _row_count(head):
        logits = jnp.where(ids < options.vocab_size, logits, -1e30)

    # Any shift leaves the softmax as it is. The largest logit is safe, but takes a pass to find.
    shift = (
        target_logit if options.single_pass else jax.lax.pmax(logits.max(1, keepdims=True), axis)
    )
    exponentials = jnp.where(is_scored, jnp.exp(logits - shift), 0)
    sum_exp = jnp.where(is_scored, jax.lax.psum(exponentials.sum(1, keepdims=True), axis), 1)
    losses = jnp.log(sum_exp) + (shift - target_logit)
    loss = jnp.sum(jnp.where(sum_exp > MAX_SUM_EXP, jnp.inf, losses), where=is_in_shard)

    # d_logits = exponentials - one_hot * sum_exp.
    if options.single_pass:  # The shift made the target's exponential 1, so just overwrite it.
        target_entries = exponentials.astype(jnp.bfloat16).at[at_target]
        d_target_logit = (1 - sum_exp).astype(jnp.bfloat16)
        d_logits = target_entries.set(d_target_logit, mode="drop", wrap_negative_indices=False)
    else:
        d_logits = exponentials - jnp.where(ids == targets, sum_exp, 0)
    if options.smoothing:
        one_hot = ids == targets
        uniform = (ids < options.vocab_size) / options.vocab_size
        # The smoothed target distribution is one_hot - moved_mass.
        difference = one_hot - uniform
        moved_mass = jnp.where(is_scored, options.smoothing * difference, 0)
        loss += jnp.sum(moved_mass * (logits - shift - jnp.log(sum_exp)))
        d_logits += sum_exp * moved_mass
    return loss, d_logits, 1 / sum_exp


def _row_count(head: Any) -> int:
    """The head may be an array, or quantized."""
    return len(jax.tree.leaves(head)[0])


def _first_id(head: Head, options: LossOptions) -> Array | int:
    axis = options.vocabulary_axis
    return jax.lax.axis_index(axis) * _row_count(head) if axis else 0


def shard_token_ids(head: Head, options: LossOptions) -> Int[Array, " padded_vocabulary"]:
    """The token ids of this device's rows of the head."""
    return _first_id(head, options) + jnp.arange(_row_count(head))


def in_chunks(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Float[Array, "chunks tokens width"], Int[Array, "chunks tokens"]]:
    """The tokens in equal chunks whose logits fit `options`, padded with unscored ones."""
    logit_count = len(hidden) * _row_count(head)
    fewest = min(len(hidden), math.ceil(logit_count / options.logits_per_chunk))
    # A count that divides the tokens needs no padding, and keeps the matmuls' tiles full.
    chunks = next((n for n in range(fewest, 2 * fewest) if len(hidden) % n == 0), fewest)
    padding = -len(hidden) % chunks
    hidden = jnp.pad(hidden, ((0, padding), (0, 0))).reshape(chunks, -1, hidden.shape[1])
    return hidden, jnp.pad(targets, (0, padding), constant_values=UNSCORED).reshape(chunks, -1)


def _over_chunks(
    accumulate: Callable[..., Any],
    start: Any,
    hidden: Hidden,
    head: Head,
    targets: Targets,
    options: LossOptions,
) -> Any:
    """Scan `accumulate` over the chunks. `is_sparse` skips those with no scored token."""

    def accumulate_if_scored(sums: Any, chunk: Chunk) -> Any:
        def skip(sums: Any, chunk: Chunk) -> Any:
            return sums, jax.tree.map(jnp.zeros_like, jax.eval_shape(accumulate, sums, chunk)[1])

        _, chunk_targets = chunk  # Scored tokens come first, so the first one decides.
        return jax.lax.cond(chunk_targets[0] != UNSCORED, accumulate, skip, sums, chunk)

    return jax.lax.scan(
        accumulate_if_scored if options.is_sparse else accumulate,
        start,
        in_chunks(hidden, head, targets, options),
    )
