"""The KV cache: a value that goes into the model and comes out again."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from quillax.batch import PADDING
from quillax.config import ModelConfig
from quillax.model.kernels import Places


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
    future, so it is masked until it is overwritten. Positions past the last slot wrap around,
    which loses nothing while the slots hold a window and the tokens that are being written.
    """

    layers: tuple[LayerCache, ...]
    positions: Int[Array, "batch slots"]
    segments: Int[Array, "batch slots"] | None = None
    ids: Int[Array, "batch slots"] | None = None

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, slots: int, dtype: str = "float32") -> "Cache":
        shape = (batch, config.key_heads, slots, config.head_size)
        layers = tuple(
            LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
            for _ in range(config.layers)
        )
        segments, ids = (
            jnp.zeros((batch, slots), jnp.int32) if is_needed else None
            for is_needed in (config.has_source, config.reads_earlier_ids)
        )
        return cls(layers, jnp.full((batch, slots), PADDING, jnp.int32), segments, ids)

    @property
    def slot_axes(self) -> Any:
        """A tree like this one, of the axis on which each array has its slots."""
        return jax.tree.map(lambda x: min(2, x.ndim - 1), self)

    @property
    def places(self) -> Places:
        return Places(self.positions, self.segments)


def with_places(slots: Places, new: Places) -> Places:
    """What each slot holds once the `new` tokens are written."""
    return jax.tree.map(lambda old, values: with_values(old, values, new.positions), slots, new)


def with_values(slots: Array, values: Array, positions: Array) -> Int[Array, "batch slots"]:
    return _write(slots[:, None], values[:, None], positions)[:, 0]


def _write(slots: Array, new: Array, positions: Array) -> Array:
    # Unless every leading axis is indexed, the compiler transposes the whole cache and back.
    rows, heads = jnp.ogrid[: slots.shape[0], : slots.shape[1]]
    own = jax.lax.rem(positions, slots.shape[2])  # Padding stays negative, and is dropped.
    places = slots.at[rows[..., None], heads[..., None], own[:, None]]
    return places.set(new.astype(slots.dtype), mode="drop", wrap_negative_indices=False)
