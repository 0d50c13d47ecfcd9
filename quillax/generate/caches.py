"""Caches of a few sizes, and moving sequences between them."""

import functools
from typing import Any

import jax
from jaxtyping import Array

from quillax import sharding
from quillax.model import Cache, Transformer
from quillax.model.cache import has_fixed_state
from quillax.model.kernels.hardware import Device

BLOCK = 128
SHORTEST_FOR_FEW, MANY_ROWS = 256, 8
SHARE_OF_MEMORY = 0.25
SLACK = 256
"""Slots beyond its window in a ring-buffer cache: room for the longest chunk of a prompt."""


class Caches:
    """Sequences move a block at a time, so no program depends on two sizes of cache."""

    def __init__(self, model: Transformer) -> None:
        config, mesh = model.config, model.kernels.mesh or sharding.make_mesh(is_local=True)
        self._config, self._dtype = config, model.kernels.cache_type
        self.rolls = config.rolls
        """Whether the largest cache is a ring buffer, so that sequences have no limit."""
        # An encoder-decoder's source and target share the slots.
        self.longest = 2 * config.context if config.has_source else config.context
        if config.window and self.rolls:
            self.longest = -(-(config.window + SLACK) // BLOCK) * BLOCK
        # Sources and their targets are mostly single sentences.
        self._block = min(BLOCK // 2 if config.has_source else BLOCK, self.longest)
        pieces = sharding.shards(mesh, "heads")
        self.is_split = mesh.size == pieces > 1
        whole: Any = sharding.named(mesh)
        heads: Any = sharding.named(mesh, None, "heads") if self.is_split else whole
        one = jax.eval_shape(lambda: Cache.empty(config, 1, 1, self._dtype))
        self.whole = whole

        def placed(slot_axis: int | None, x: Array) -> Any:
            has_heads = slot_axis == 2 and x.shape[1] % pieces == 0
            return heads if has_heads else whole

        self.placement = one.map(placed)
        self.can_rewind = not has_fixed_state(config)
        """Whether a row can go back to an earlier token, as prefix reuse and speculation need."""

        def bytes_per_token(slot_axis: int | None, x: Array) -> float:
            # A row has at least one block of slots, over which its fixed-size state is spread.
            return x.size * x.dtype.itemsize / (self._block if slot_axis is None else 1)

        token_bytes = sum(jax.tree.leaves(one.map(bytes_per_token)))
        device = Device.current()
        memory, self.most_rows = device.memory * (pieces if self.is_split else 1), device.most_rows
        self.most_tokens = int(SHARE_OF_MEMORY * memory / token_bytes)

        jit = functools.partial(jax.jit, out_shardings=self.placement)
        self._empty = jit(functools.partial(Cache.empty, config), static_argnums=(0, 1, 2))
        self._take = jit(functools.partial(_block_of, self._block))
        self._put = jit(_with_block, donate_argnums=0)
        self._shapes: set[tuple[int, int]] = set()

    def length_for(self, tokens: int, rows: int = 1) -> int:
        """Decoding pays for the whole cache, so it grows with what is in use."""
        shortest = self._block if rows >= MANY_ROWS or self._config.has_source else SHORTEST_FOR_FEW
        return min(self.longest, max(shortest, 2 ** (tokens - 1).bit_length()))

    def is_rolling(self, length: int) -> bool:
        return self.rolls and length == self.longest

    def empty(self, rows: int, length: int) -> Cache:
        cache = self._empty(rows, length, self._dtype)
        if (rows, length) not in self._shapes:  # Compiles the moves now, with the rest.
            self._shapes.add((rows, length))
            cache = self.copied(cache, 0, 1, cache, 0)
        return cache

    def copied(self, source: Cache, row: int, tokens: int, target: Cache, to_row: int) -> Cache:
        """`target`, which is donated, with the first `tokens` of a row of `source`.

        Fixed-size state is copied whole, so it must be that after exactly those tokens.
        """
        for start in range(0, min(tokens, self.longest), self._block):
            start = min(start, self.longest - self._block)
            target = self._put(target, self._take(source, row, start), to_row, start)
        return target


def _block_of(size: int, cache: Cache, row: Array, start: Array) -> Cache:
    def block(axis: int | None, x: Array) -> Array:
        own = jax.lax.dynamic_index_in_dim(x, row)
        return own if axis is None else jax.lax.dynamic_slice_in_dim(own, start, size, axis)

    return cache.map(block)


def _with_block(cache: Cache, block: Cache, row: Array, start: Array) -> Cache:
    def placed(axis: int | None, x: Array, new: Array) -> Array:
        corner = [row, *(start if each == axis else 0 for each in range(1, x.ndim))]
        return jax.lax.dynamic_update_slice(x, new, corner)

    return cache.map(placed, block)
