"""Checksums of arrays, computed where the arrays lie.

A hash of a file's bytes would depend on the mesh that wrote it. Here each element is hashed with
its position, and the hashes are added, so any mesh gives the same result from one pass over its
own shards. That guards against damage, not against forgery.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tree = dict[str, Any]
type Words = np.ndarray | jax.Array

MOST_BYTES_FOR_NUMPY = 2**23
"""Below this size, NumPy has finished before JAX would have traced its program."""

_SEEDS = 0x9E3779B9, 0x7F4A7C15  # One for each half of a checksum.


def array_names(tree: Tree) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


def hashes(tree: Tree) -> Words:
    """Two 32-bit words for each array."""
    leaves = jax.tree.leaves(tree)
    is_small = sum(leaf.nbytes for leaf in leaves) <= MOST_BYTES_FOR_NUMPY
    if is_small and jax.process_count() == 1:
        return np.array([_hash_on_host(np.asarray(leaf)) for leaf in leaves])
    return _hashes_on_devices(leaves)


def as_text(words: Words) -> list[str]:
    return [f"{high:08x}{low:08x}" for high, low in words.tolist()]


@jax.jit
def word_sums(tree: Tree) -> jax.Array:
    """The checksums of format version 1, which do not depend on order."""
    return jnp.stack([leaf.view(jnp.uint32).sum() for leaf in jax.tree.leaves(tree)])


def _hash_on_host(array: np.ndarray) -> np.ndarray:
    return np.array([terms.sum(dtype=np.uint32) for terms in _terms(array, np)])


@jax.jit
def _hashes_on_devices(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack([_hash_on_devices(array) for array in arrays])


@jax.jit  # Traced once for each shape.
def _hash_on_devices(array: jax.Array) -> jax.Array:
    terms = _terms(array, jnp)
    # As one reduction, it reads the array once and stores nothing of its size.
    sums = jax.lax.reduce(
        terms,
        (np.uint32(0), np.uint32(0)),
        lambda left, right: (left[0] + right[0], left[1] + right[1]),
        range(terms[0].ndim),
    )
    return jnp.stack(sums)


def _terms(array: Words, library: ModuleType) -> tuple[Words, ...]:
    """Each element's hash, for each seed. `library` is `np` or `jnp`."""
    array = library.atleast_1d(array)
    bits = array.view(f"uint{8 * array.dtype.itemsize}").astype(np.uint32)
    return tuple(_mix(bits ^ _position_keys(bits.shape, seed, library)) for seed in _SEEDS)


def _position_keys(shape: tuple[int, ...], seed: int, library: ModuleType) -> Words:
    """A key for each element. It is built axis by axis, as a flat index could pass 2^32."""
    keys = library.asarray(np.uint32(seed))
    for size in shape:
        keys = _mix(keys[..., None] + library.arange(size, dtype=np.uint32) * np.uint32(seed))
    return keys


def _mix(x: Words) -> Words:
    """MurmurHash3's finalizer: a bijection in which each bit affects all the others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
