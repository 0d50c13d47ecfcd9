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

LARGEST_TOTAL = 1e26
"""A sum of exponentials that still leaves room in float32 for the matmuls that follow."""


class LossOptions(NamedTuple):
    vocab_size: int
    matmul: Matmul
    logits_per_chunk: int
    vocabulary_axis: str | tuple[str, ...] | None = None
    """Under `shard_map`, the mesh axis that splits the head. Each device returns its share."""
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

    def add(total: Array, chunk: tuple[Hidden, Targets]) -> tuple[Array, None]:
        return total + _chunk_loss(chunk[0], head, chunk[1], options)[0], None

    return _over_chunks(add, jnp.zeros(()), hidden, head, targets, options)[0]


def _forward(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Array, Any]:
    compute = functools.partial(_loss_and_gradients, hidden, head, targets)
    result = compute(options)
    if not options.single_pass:
        return result
    # The single pass overflows if a token's loss is above 60 nats. That is rare, so it is redone.
    is_sound = jnp.isfinite(jax.lax.psum(result[0], options.vocabulary_axis or ()))
    safe = options._replace(single_pass=False, logits_per_chunk=options.logits_per_chunk // 2)
    return jax.lax.cond(is_sound, lambda: result, lambda: compute(safe))


def _backward(
    options: LossOptions, gradients: tuple[Array, Array], scale: Array
) -> tuple[Any, ...]:
    return *((gradient * scale).astype(gradient.dtype) for gradient in gradients), None


chunked.defvjp(_forward, _backward)


def _loss_and_gradients(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Array, tuple[Hidden, Head]]:
    """Both gradients are taken while a chunk's logits are at hand, so none is computed twice."""

    def add(sums: tuple[Array, Array], chunk: tuple[Hidden, Targets]) -> tuple[Any, Array]:
        loss, d_logits, scales = _chunk_loss(chunk[0], head, chunk[1], options)
        d_head = options.matmul(d_logits, scales * chunk[0], "km,kn")
        d_hidden = scales * options.matmul(d_logits, head, "mk,kn")
        return (sums[0] + loss, sums[1] + d_head), d_hidden.astype(hidden.dtype)

    zeros = jnp.zeros(()), jnp.zeros(head.shape)
    (loss, d_head), d_hidden = _over_chunks(add, zeros, hidden, head, targets, options)
    return loss, (d_hidden.reshape(-1, hidden.shape[1])[: len(hidden)], d_head.astype(head.dtype))


def _chunk_loss(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Array, Float[Array, "tokens padded_vocabulary"], Float[Array, "tokens 1"]]:
    """The summed loss, and its gradient by the logits, softmax - one_hot, as two factors.

    The second factor is the softmax's 1 / sum, which is cheaper to apply to the hidden states.
    """
    axis = options.vocabulary_axis or ()
    first, targets = _first_id(head, options), targets[:, None]
    columns = own_ids(head, options)
    is_scored, is_here = targets != UNSCORED, (targets >= first) & (targets < first + _rows(head))
    at_target = jnp.arange(len(targets))[:, None], targets - first

    if options.single_pass:  # float16 has eight times bfloat16's precision, and range enough.
        logits = hidden.astype(jnp.float16) @ head.astype(jnp.float16).T
    else:
        logits = options.matmul(hidden, head)
    picked = logits.at[at_target].get(mode="clip").astype(jnp.float32)
    picked = jax.lax.psum(jnp.where(is_here, picked, 0), axis)
    logits = logits.astype(jnp.float32)
    if axis or options.vocab_size < _rows(head):
        logits = jnp.where(columns < options.vocab_size, logits, -1e30)

    # Any shift leaves the softmax as it is. The largest logit is safe, but takes a pass to find.
    shift = picked if options.single_pass else jax.lax.pmax(logits.max(1, keepdims=True), axis)
    exponentials = jnp.where(is_scored, jnp.exp(logits - shift), 0)
    total = jnp.where(is_scored, jax.lax.psum(exponentials.sum(1, keepdims=True), axis), 1)
    losses = jnp.log(total) + (shift - picked)
    loss = jnp.sum(jnp.where(total > LARGEST_TOTAL, jnp.inf, losses), where=is_here)

    if options.single_pass:  # Written in place, where the target's exponential is 1.
        entries = exponentials.astype(jnp.bfloat16).at[at_target]
        corrected = (1 - total).astype(jnp.bfloat16)
        d_logits = entries.set(corrected, mode="drop", wrap_negative_indices=False)
    else:
        d_logits = exponentials - jnp.where(columns == targets, total, 0)
    if options.smoothing:
        moved = (columns == targets) - (columns < options.vocab_size) / options.vocab_size
        moved = jnp.where(is_scored, options.smoothing * moved, 0)
        loss += jnp.sum(moved * (logits - shift - jnp.log(total)))
        d_logits += total * moved
    return loss, d_logits, 1 / total


def _rows(head: Any) -> int:
    """Of a plain or a quantized head."""
    return len(jax.tree.leaves(head)[0])


def _first_id(head: Head, options: LossOptions) -> Array | int:
    axis = options.vocabulary_axis
    return jax.lax.axis_index(axis) * _rows(head) if axis else 0


def own_ids(head: Head, options: LossOptions) -> Int[Array, " padded_vocabulary"]:
    """The token ids of this device's rows of the head."""
    return _first_id(head, options) + jnp.arange(_rows(head))


def in_chunks(
    hidden: Hidden, head: Head, targets: Targets, options: LossOptions
) -> tuple[Float[Array, "chunks tokens width"], Int[Array, "chunks tokens"]]:
    """The tokens in equal chunks whose logits fit `options`, padded with unscored ones."""
    fewest = min(len(hidden), -(-len(hidden) * _rows(head) // options.logits_per_chunk))
    # A count that divides the tokens needs no padding, and keeps the matmuls' tiles full.
    chunks = next((n for n in range(fewest, 2 * fewest) if len(hidden) % n == 0), fewest)
    padding = -len(hidden) % chunks
    hidden = jnp.pad(hidden, ((0, padding), (0, 0))).reshape(chunks, -1, hidden.shape[1])
    return hidden, jnp.pad(targets, (0, padding), constant_values=UNSCORED).reshape(chunks, -1)


def _over_chunks(
    add: Callable[..., Any],
    start: Any,
    hidden: Hidden,
    head: Head,
    targets: Targets,
    options: LossOptions,
) -> Any:
    """Scan `add` over the chunks. `is_sparse` skips those with no scored token."""

    def add_if_scored(sums: Any, chunk: tuple[Hidden, Targets]) -> Any:
        def skip(sums: Any, chunk: tuple[Hidden, Targets]) -> Any:
            return sums, jax.tree.map(jnp.zeros_like, jax.eval_shape(add, sums, chunk)[1])

        return jax.lax.cond(chunk[1][0] != UNSCORED, add, skip, sums, chunk)

    return jax.lax.scan(
        add_if_scored if options.is_sparse else add,
        start,
        in_chunks(hidden, head, targets, options),
    )
