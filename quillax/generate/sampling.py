"""The sampling rule. Settings are arrays with a value for each row, so none recompiles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

Logits = Float[Array, "rows vocabulary"]


class Penalties(NamedTuple):
    repetition: Float[Array, " rows"]
    frequency: Float[Array, " rows"]
    presence: Float[Array, " rows"]
    generated_from: Int[Array, " rows"]
    """The history's column at which the generated tokens begin. It may be negative."""


class SamplingParameters(NamedTuple):
    temperature: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    key: UInt32[Array, "rows 2"]


def penalised(
    logits: Logits,
    penalties: Penalties,
    history: Int[Array, "rows length"],
    last_columns: Int[Array, " rows"],
    window: int,
) -> Logits:
    """Logits after the penalties, which count the latest `window` tokens of each row's history.

    `last_columns` is where each history ends. The repetition penalty counts the prompt too, and
    the other two only what was generated.
    """
    repetition, frequency, presence, generated_from = (each[:, None] for each in penalties)
    rows, columns = jnp.arange(len(logits))[:, None], jnp.arange(history.shape[1])

    def counts(since: Array | int) -> Logits:
        counted = (columns >= since) & (columns <= last_columns[:, None])
        counted &= columns > last_columns[:, None] - window
        return jnp.zeros_like(logits).at[rows, history].add(counted.astype(logits.dtype))

    def apply() -> Logits:
        with_repetition_penalty = jnp.where(logits > 0, logits / repetition, logits * repetition)
        generated_counts = counts(generated_from)
        return (
            jnp.where(counts(0) > 0, with_repetition_penalty, logits)
            - frequency * generated_counts
            - jnp.where(generated_counts > 0, presence, 0)
        )

    any_penalty = jnp.any((repetition != 1) | (frequency != 0) | (presence != 0))
    return jax.lax.cond(any_penalty, apply, lambda: logits)


def sample(
    logits: Logits, parameters: SamplingParameters, positions: Int[Array, " rows"]
) -> Int[Array, " rows"]:
    """A token for each row, from random numbers that only its key and position decide."""

    def add_noise(key: Array, position: Array, logits: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return logits + jax.random.gumbel(key, logits.shape)  # The Gumbel-max trick.

    greedy = _argmax(logits)
    is_random = parameters.temperature > 0

    def sample_random_rows() -> Array:
        noisy = jax.vmap(add_noise)(parameters.key, positions, truncated(logits, parameters))
        return jnp.where(is_random, _argmax(noisy), greedy)

    return jax.lax.cond(is_random.any(), sample_random_rows, lambda: greedy)


def _argmax(logits: Logits) -> Int[Array, " rows"]:
    """Faster than `jnp.argmax`, which a CPU does not vectorise. A row with a NaN gives token 0."""
    is_lower = logits < logits.max(axis=1, keepdims=True)
    return jnp.where(is_lower, logits.shape[1], jnp.arange(logits.shape[1])).min(axis=1)


def truncated(logits: Logits, parameters: SamplingParameters) -> Logits:
    """Temperature, top-k, top-p (nucleus), then min-p. Ties are kept or dropped together."""
    temperature = jnp.where(parameters.temperature > 0, parameters.temperature, 1)[:, None]
    logits = (logits - logits.max(axis=1, keepdims=True)) / temperature
    logits = _keep_top_mass(logits, jnp.ones_like(logits), parameters.top_k, parameters.top_k > 0)
    probabilities = jnp.exp(logits)  # Relative to the likeliest token's.
    logits = _keep_top_mass(
        logits, probabilities, parameters.top_p * probabilities.sum(axis=1), parameters.top_p < 1
    )
    return jnp.where(probabilities >= parameters.min_p[:, None], logits, -jnp.inf)


def _keep_top_mass(logits: Logits, mass: Logits, needed: Array, is_enabled: Array) -> Logits:
    """Keep the fewest top logits, all at most 0, whose `mass` sums to `needed`.

    For top-p the mass is a token's probability, and for top-k it is 1.

    Sorting a vocabulary is slow, so this finds the cut-off one bit at a time: the bits of a
    positive float, read as an integer, have the same order as the float.
    """
    distance = jnp.abs(logits).view(jnp.int32)  # Below the top logit, as an integer.

    # Find the largest cut-off such that the tokens strictly nearer the top have too little mass.
    def refine(bit: int, cutoff: Array) -> Array:
        trial = cutoff | (1 << (30 - bit))
        enough = jnp.sum(mass, axis=1, where=distance < trial[:, None]) >= needed
        return jnp.where(enough, cutoff, trial)

    iterations = jnp.where(is_enabled.any(), 31, 0)  # One for each bit but the sign.
    cutoff = jax.lax.fori_loop(0, iterations, refine, jnp.zeros(len(logits), jnp.int32))
    return jnp.where((distance <= cutoff[:, None]) | ~is_enabled[:, None], logits, -jnp.inf)
