"""Ways to tell the model about order."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from quillax.config import ModelConfig
from quillax.model.layers import Part, Stream

Heads = Float[Array, "batch heads sequence size"]
Rotate = Callable[[Heads], Heads]


class Positions(Part):
    """No positions. A scheme overrides one or both of these methods."""

    def add(self, x: Stream, positions: Int[Array, "#batch sequence"]) -> Stream:
        """Mark the embeddings."""
        return x

    def rotation(self, positions: Int[Array, "#batch sequence"]) -> Rotate:
        """A function that every layer applies to its queries and keys."""
        return lambda heads: heads


class Learned(Positions):
    """A trained vector for each position, as in GPT-2."""

    @nn.compact
    def add(self, x: Stream, positions: Int[Array, "#batch sequence"]) -> Stream:
        shape = {"positions": self.config.context, "width": self.config.width}
        return x + self.weight("embedding", shape, std=0.02)[positions]


class Rotary(Positions):
    """RoPE (Su et al. 2021): channels i and i + size/2 turn by position / base^(2i / size)."""

    def rotation(self, positions: Int[Array, "#batch sequence"]) -> Rotate:
        frequencies = (wave_frequencies(self.config) * slowing(self.config)).astype(np.float32)
        angles = positions[:, None, :, None].astype(jnp.float32) * frequencies
        # Without the barrier, XLA works these out again for every head of every row.
        cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))

        def rotate(heads: Heads) -> Heads:
            a, b = jnp.split(heads, 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        return rotate


def wave_frequencies(config: ModelConfig) -> np.ndarray:
    return config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)


def slowing(config: ModelConfig) -> np.ndarray:
    """What multiplies each frequency. Between the bands it is linear in the frequency."""
    frequencies, slowest = wave_frequencies(config), 1 / config.rope_factor
    if not config.rope_bands:
        return np.full_like(frequencies, slowest)
    return np.interp(frequencies, 2 * np.pi / np.array(config.rope_bands[::-1]), [slowest, 1])


SCHEMES: dict[str, type[Positions]] = {"rope": Rotary, "learned": Learned, "none": Positions}
