"""The KV cache: a value that goes into the model and comes out again."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from quillax.batch import PADDING
from quillax.config import ModelConfig


class LayerCache(NamedTuple):
    keys: Float[Array, "batch kv_heads slots size"]
    values: Float[Array, "batch kv_heads slots size"]

    def written(self, keys: Array, values: Array, positions: Array) -> "LayerCache":
        return LayerCache(
            _write(self.keys, keys, positions), _write(self.values, values, positions)
        )


class Cache(NamedTuple):
    """Keys and values of earlier tokens, each in the slot that its position numbers.

    A row can start a new sequence at any time: what is left of the old one lies in the new one's
    future, so it is masked until it is overwritten.
    """

    layers: tuple[LayerCache, ...]
    positions: Int[Array, "batch slots"]

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, slots: int, dtype: str = "float32") -> "Cache":
        shape = (batch, config.key_heads, slots, config.head_size)
        layers = tuple(
            LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
            for _ in range(config.layers)
        )
        return cls(layers, jnp.full((batch, slots), PADDING, jnp.int32))

    @property
    def slot_axes(self) -> Any:
        """A tree like this one, of the axis on which each array has its slots."""
        return jax.tree.map(lambda x: min(2, x.ndim - 1), self)

    def positions_with(self, positions: Int[Array, "batch sequence"]) -> Array:
        return _write(self.positions[:, None], positions[:, None], positions)[:, 0]


def _write(slots: Array, new: Array, positions: Array) -> Array:
    # Unless every leading axis is indexed, the compiler transposes the whole cache and back.
    rows, heads = jnp.ogrid[: slots.shape[0], : slots.shape[1]]
    places = slots.at[rows[..., None], heads[..., None], positions[:, None]]
    return places.set(new.astype(slots.dtype), mode="drop", wrap_negative_indices=False)
