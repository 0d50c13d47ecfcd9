"""Positional encodings."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from quillax.config import ModelConfig
from quillax.model.kernels.attention import Bias
from quillax.model.layers import INIT_GAIN, HiddenStates, Part

Heads = Float[Array, "batch heads sequence head_dim"]
Rotate = Callable[[Heads], Heads]


class Positions(Part):
    """No positions. A scheme overrides any of these methods."""

    def add(self, x: HiddenStates, positions: Int[Array, "#batch sequence"]) -> HiddenStates:
        """The embeddings, with their positions added."""
        return x

    def rotation(self, positions: Int[Array, "#batch sequence"]) -> Rotate:
        """A function that every layer applies to its queries and keys."""
        return lambda heads: heads

    def bias(self, queries: Heads) -> Bias | None:
        """What one layer adds to its attention scores."""
        return None


class Sinusoidal(Positions):
    """Channels 2i and 2i + 1 get the sine and cosine of position / 10,000^(2i / width)."""

    def add(self, x: HiddenStates, positions: Int[Array, "#batch sequence"]) -> HiddenStates:
        width, channels = self.config.width, np.arange(self.config.width)
        pair, is_odd = np.divmod(channels, 2)
        angles = _angles(positions, 10_000.0 ** -(2 * pair / width))
        waves = jnp.where(is_odd, jnp.cos(angles), jnp.sin(angles))
        # As in Vaswani et al. 2017, small embeddings are scaled up to match the sinusoids.
        scale = 1 if self.config.normalises_embeddings else width**0.5
        return scale * x + waves


class Learned(Positions):
    """A trained vector for each position, as in GPT-2."""

    @nn.compact
    def add(self, x: HiddenStates, positions: Int[Array, "#batch sequence"]) -> HiddenStates:
        shape = {"positions": self.config.context, "width": self.config.width}
        return x + self.weight("embedding", shape, std=0.02, role="embedding")[positions]


class Rotary(Positions):
    """RoPE (Su et al. 2021): channels i and i + size/2 rotate by position / base^(2i / size)."""

    def rotation(self, positions: Int[Array, "#batch sequence"]) -> Rotate:
        angles = _angles(
            positions[:, None], rope_frequencies(self.config) * rope_scaling(self.config)
        )
        # Without the barrier, XLA recomputes these for every head of every row.
        cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))

        def rotate(heads: Heads) -> Heads:
            a, b = jnp.split(heads, 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        return rotate


class Alibi(Positions):
    """ALiBi (Press et al. 2022): a score falls with distance, at a slope that is the head's own."""

    def bias(self, queries: Heads) -> Bias:
        # Geometric from 2^(-8/n) to 2^-8. Heads beyond a power of two take slopes in between.
        heads = self.config.heads
        n = 2 ** (heads.bit_length() - 1)  # The largest power of two that is at most `heads`.
        exponents = -8 / n * np.concatenate([np.arange(1, n + 1), np.arange(heads - n) + 0.5])
        slopes = np.exp2(exponents, dtype=np.float32)[:, None, None]
        return Partial(_linear_bias, jnp.broadcast_to(slopes, (*queries.shape[:3], 1)))


def _linear_bias(slopes: Array, distances: Array) -> Array:
    return -slopes * jnp.abs(distances)[:, None]


class Relative(Positions):
    """Shaw et al. 2018: each layer adds to a key a trained vector for its clipped distance."""

    @nn.compact
    def bias(self, queries: Heads) -> Bias:
        size = self.config.resolved_head_dim
        shape = {"distances": 2 * self.config.relative_distance + 1, "channels": size}
        table = self.weight("keys", shape, std=INIT_GAIN)
        scores = jnp.matmul(queries, table.T, precision="highest")
        return Partial(_relative_bias, scores * size**-0.5)


def _relative_bias(scores: Array, distances: Array) -> Array:
    # `scores` has each query's score for each clipped distance, and each key selects one.
    # That is a matmul, since the gradient of a look-up is a slow scatter.
    furthest = scores.shape[-1] // 2
    chosen = jax.nn.one_hot(distances.clip(-furthest, furthest) + furthest, 2 * furthest + 1)
    return jnp.einsum("bhqd,bqkd->bhqk", scores, chosen, precision="highest")


def _angles(positions: Array, frequencies: np.ndarray) -> Array:
    """position * frequency, modulo 2 pi.

    In float32 that would lose its precision at large positions. So angles are integers, in units
    of 2 pi / 2^32, and overflow takes the modulus exactly.
    """
    units_per_position = (np.round(frequencies / (2 * np.pi) % 1 * 2**32) % 2**32).astype(np.uint32)
    units = (positions[..., None].astype(jnp.uint32) * units_per_position).view(jnp.int32)
    return units.astype(jnp.float32) * (2 * np.pi / 2**32)


def rope_frequencies(config: ModelConfig) -> np.ndarray:
    return config.rope_base ** -(
        np.arange(0, config.resolved_head_dim, 2) / config.resolved_head_dim
    )


def rope_scaling(config: ModelConfig) -> np.ndarray:
    """The factor on each frequency, which is 1 / rope_factor.

    With `rope_bands`, as in Llama 3, that holds above the longer of those two wavelengths, and
    the factor rises to 1 at the shorter.
    """
    frequencies = rope_frequencies(config)
    smallest_factor = 1 / config.rope_factor
    if not config.rope_bands:
        return np.full_like(frequencies, smallest_factor)
    high, low = (2 * np.pi / wavelength for wavelength in config.rope_bands)
    return np.interp(frequencies, [low, high], [smallest_factor, 1])


SCHEMES: dict[str, type[Positions]] = {
    "rope": Rotary,
    "alibi": Alibi,
    "sinusoidal": Sinusoidal,
    "learned": Learned,
    "relative": Relative,
    "none": Positions,
}
