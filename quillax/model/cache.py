"""Every layer's state, as a value that goes into the model and comes out again."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from quillax.batch import PADDING
from quillax.config import ModelConfig
from quillax.model.block import initial_state
from quillax.model.kernels import TokenLayout
from quillax.model.kv_cache import KVCache
from quillax.model.mixers import State


class Cache(NamedTuple):
    """The layers' states, and which token is in each slot of their KV caches."""

    layers: tuple[State, ...]
    positions: Int[Array, "batch slots"]
    segments: Int[Array, "batch slots"] | None = None
    """In an encoder-decoder, whether a slot is the source's or the target's."""
    ids: Int[Array, "batch slots"] | None = None
    """Kept only for n-gram embeddings, which read earlier ids."""

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, slots: int, dtype: str = "float32") -> "Cache":
        layers = [initial_state(config, spec, batch, slots, dtype) for spec in config.layer_specs]
        return cls(
            tuple(layers),
            positions=jnp.full((batch, slots), PADDING, jnp.int32),
            segments=jnp.zeros((batch, slots), jnp.int32) if config.has_source else None,
            ids=jnp.zeros((batch, slots), jnp.int32) if config.reads_earlier_ids else None,
        )

    @property
    def layout(self) -> TokenLayout:
        return TokenLayout(self.positions, self.segments)

    def map(self, function: Callable[..., Any], *others: "Cache") -> "Cache":
        """`function(slot_axis, *arrays)` for each array. Fixed-size state has None for its axis."""

        def map_arrays(slot_axis: int | None, *trees: Any) -> Any:
            return jax.tree.map(functools.partial(function, slot_axis), *trees)

        def map_state(*states: State) -> State:
            slot_axis = 2 if _is_kv_cache(states[0]) else None  # [batch, kv_heads, slots, head_dim]
            return map_arrays(slot_axis, *states)

        caches = self, *others
        layers = jax.tree.map(map_state, *(cache.layers for cache in caches), is_leaf=_is_kv_cache)
        per_slot = [(cache.positions, cache.segments, cache.ids) for cache in caches]
        return Cache(layers, *map_arrays(1, *per_slot))  # [batch, slots]


@functools.cache
def has_fixed_state(config: ModelConfig) -> bool:
    """Whether any layer sums up the past in a state of fixed size.

    A KV cache can go back to any earlier token, or be read by several continuations. A fixed-size
    state can only continue from its latest token.
    """
    states = jax.eval_shape(
        lambda: [initial_state(config, spec, 1, 1, "float32") for spec in set(config.layer_specs)]
    )
    return not all(map(_is_kv_cache, jax.tree.leaves(states, is_leaf=_is_kv_cache)))


def _is_kv_cache(state: State) -> bool:
    return isinstance(state, KVCache)
