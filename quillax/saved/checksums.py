"""Checksums of arrays, computed where the arrays lie.

A hash of a file's bytes would depend on the mesh that wrote it. Here each element is hashed with
its position, and the hashes are added, so any mesh gives the same result from one pass over its
own shards. That guards against damage, not against forgery.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tree = dict[str, Any]

_SEEDS = 0x9E3779B9, 0x7F4A7C15  # One for each half of a checksum.


def array_names(tree: Tree) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


@jax.jit
def hashes(tree: Tree) -> jax.Array:
    """Two 32-bit words for each array."""
    return jnp.stack([_hash(leaf) for leaf in jax.tree.leaves(tree)])


def as_text(words: jax.Array) -> list[str]:
    return [f"{high:08x}{low:08x}" for high, low in words.tolist()]


@jax.jit
def word_sums(tree: Tree) -> jax.Array:
    """The checksums of format version 1, which do not depend on order."""
    return jnp.stack([leaf.view(jnp.uint32).sum() for leaf in jax.tree.leaves(tree)])


def _hash(array: jax.Array) -> jax.Array:
    array = jnp.atleast_1d(array)
    bits = array.view(f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
    terms = tuple(_mix(bits ^ _position_keys(bits.shape, seed)) for seed in _SEEDS)
    # As one reduction, it reads the array once and stores nothing of its size.
    sums = jax.lax.reduce(
        terms,
        (np.uint32(0), np.uint32(0)),
        lambda left, right: (left[0] + right[0], left[1] + right[1]),
        range(bits.ndim),
    )
    return jnp.stack(sums)


def _position_keys(shape: tuple[int, ...], seed: int) -> jax.Array:
    """A key for each element. It is built axis by axis, as a flat index could pass 2^32."""
    keys = jnp.uint32(seed)
    for size in shape:
        keys = _mix(keys[..., None] + jnp.arange(size, dtype=jnp.uint32) * np.uint32(seed))
    return keys


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: a bijection in which each bit affects all the others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
