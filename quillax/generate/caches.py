"""KV caches of a few sizes, and moving sequences between them."""

import functools
import math
from typing import Any

import jax
from jaxtyping import Array

from quillax import sharding
from quillax.model import Cache, Transformer
from quillax.model.cache import has_fixed_state
from quillax.model.kernels.hardware import Device

BLOCK = 128
# A small batch gains little from a shorter cache, and each length costs a compilation.
SMALL_BATCH_MIN_LENGTH = 256
LARGE_BATCH_ROWS = 8
SHARE_OF_MEMORY = 0.25
RING_BUFFER_SLACK = 256
"""Slots beyond its window in a ring-buffer cache: room for the longest chunk of a prompt."""


class Caches:
    """Sizes and allocates a model's caches, and copies rows between them.

    Rows are copied a block at a time, so no program is compiled for each pair of cache sizes.
    """

    def __init__(self, model: Transformer) -> None:
        config, mesh = model.config, model.kernels.mesh or sharding.make_mesh(is_local=True)
        self._config, self._dtype = config, model.kernels.cache_type
        self.has_ring_buffer = config.has_ring_buffer
        """Whether the largest cache is a ring buffer, so that sequences have no limit."""
        # An encoder-decoder's source and target share the slots.
        self.max_length = 2 * config.context if config.has_source else config.context
        if config.window and self.has_ring_buffer:
            self.max_length = math.ceil((config.window + RING_BUFFER_SLACK) / BLOCK) * BLOCK
        # Sources and their targets are mostly single sentences.
        self._block = min(BLOCK // 2 if config.has_source else BLOCK, self.max_length)
        head_shards = sharding.shards(mesh, "heads")
        self.is_tensor_parallel = head_shards > 1 and head_shards == mesh.size
        replicated: Any = sharding.named(mesh)
        by_head: Any = (
            sharding.named(mesh, None, "heads") if self.is_tensor_parallel else replicated
        )
        one_token = jax.eval_shape(lambda: Cache.empty(config, 1, 1, self._dtype))
        self.replicated = replicated

        def sharding_of(slot_axis: int | None, x: Array) -> Any:
            is_kv_array = slot_axis == 2  # [batch, kv_heads, slots, head_dim]
            return by_head if is_kv_array and x.shape[1] % head_shards == 0 else replicated

        self.shardings = one_token.map(sharding_of)
        self.can_rewind = not has_fixed_state(config)
        """Whether a row can go back to an earlier token, as prefix reuse and speculation need."""

        def bytes_per_token(slot_axis: int | None, x: Array) -> float:
            # A row has at least one block of slots, over which its fixed-size state is spread.
            return x.size * x.dtype.itemsize / (self._block if slot_axis is None else 1)

        token_bytes = sum(jax.tree.leaves(one_token.map(bytes_per_token)))
        device = Device.current()
        memory = device.memory * (head_shards if self.is_tensor_parallel else 1)
        self.max_rows = device.max_rows
        self.max_cached_tokens = int(SHARE_OF_MEMORY * memory / token_bytes)

        jit = functools.partial(jax.jit, out_shardings=self.shardings)
        self._empty = jit(functools.partial(Cache.empty, config), static_argnums=(0, 1, 2))
        self._read_block = jit(functools.partial(_block_of, self._block))
        self._write_block = jit(_with_block, donate_argnums=0)
        self._compiled_shapes: set[tuple[int, int]] = set()

    def length_for(self, tokens: int, rows: int = 1) -> int:
        """Decoding pays for the whole cache, so it grows with what is in use."""
        starts_short = rows >= LARGE_BATCH_ROWS or self._config.has_source
        shortest = self._block if starts_short else SMALL_BATCH_MIN_LENGTH
        return min(self.max_length, max(shortest, 2 ** (tokens - 1).bit_length()))

    def is_ring_buffer(self, length: int) -> bool:
        return self.has_ring_buffer and length == self.max_length

    def empty(self, rows: int, length: int) -> Cache:
        cache = self._empty(rows, length, self._dtype)
        if (rows, length) not in self._compiled_shapes:
            # Compile `copy_row` now, so that a later request does not wait for it.
            self._compiled_shapes.add((rows, length))
            cache = self.copy_row(cache, 0, cache, 0, tokens=1)
        return cache

    def copy_row(self, source: Cache, row: int, target: Cache, to_row: int, tokens: int) -> Cache:
        """Copy the first `tokens` of a row of `source` into `target`, which is donated.

        Fixed-size state is copied whole, so the row must have read exactly that many tokens.
        """
        for start in range(0, min(tokens, self.max_length), self._block):
            start = min(start, self.max_length - self._block)
            block = self._read_block(source, row, start)
            target = self._write_block(target, block, to_row, start)
        return target


def _block_of(size: int, cache: Cache, row: Array, start: Array) -> Cache:
    def block(axis: int | None, x: Array) -> Array:
        own = jax.lax.dynamic_index_in_dim(x, row)
        return own if axis is None else jax.lax.dynamic_slice_in_dim(own, start, size, axis)

    return cache.map(block)


def _with_block(cache: Cache, block: Cache, row: Array, start: Array) -> Cache:
    def updated(axis: int | None, x: Array, new: Array) -> Array:
        start_indices = [row, *(start if each == axis else 0 for each in range(1, x.ndim))]
        return jax.lax.dynamic_update_slice(x, new, start_indices)

    return cache.map(updated, block)
