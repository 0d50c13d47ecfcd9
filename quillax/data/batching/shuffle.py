"""Shuffling and mixing by arithmetic on an index, with no table and no state."""

from collections.abc import Iterator, Sequence

import numpy as np

_ROUNDS = 6


def splitmix64(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: unrelated 64-bit numbers from related ones."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def permuted(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each index goes in the permutation of range(size) that its key names.

    A Feistel network permutes a power of two; repeating it until the result is in range
    permutes the range (cycle walking; Black and Rogaway 2002).
    """
    bits = max(2, (size - 1).bit_length())
    result, pending = indices.astype(np.uint64), np.arange(len(indices))
    while len(pending):
        x, key, low_bits = result[pending], keys[pending], bits // 2
        for _ in range(_ROUNDS):
            high_bits, key = bits - low_bits, splitmix64(key)
            low = x & (2**low_bits - 1)
            x = low << high_bits | (x >> low_bits ^ splitmix64(low ^ key)) & (2**high_bits - 1)
            low_bits = high_bits
        result[pending] = x
        pending = pending[x >= size]
    return result.astype(np.int64)


def unpermuted(values: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """The index that `permuted` sends to each value: the same rounds, backwards."""
    bits = max(2, (size - 1).bit_length())
    result, pending = values.astype(np.uint64), np.arange(len(values))
    while len(pending):
        x, key, low_bits = result[pending], keys[pending], bits // 2
        rounds = []
        for _ in range(_ROUNDS):
            key = splitmix64(key)
            rounds.append((key, low_bits))
            low_bits = bits - low_bits
        for key, low_bits in reversed(rounds):
            high_bits = bits - low_bits
            low = x >> high_bits
            x = ((x ^ splitmix64(low ^ key)) & (2**high_bits - 1)) << low_bits | low
        result[pending] = x
        pending = pending[x >= size]
    return result.astype(np.int64)


def interleaved(
    indices: np.ndarray, weights: Sequence[float]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Interleave the sources in proportion, evenly from the very first.

    Yields, for each source, which of `indices` it takes and their numbers within that source.
    """
    places = np.arange(len(indices))
    for source, weight in enumerate(weights):
        share = weight / sum(weights[source:])
        before, after = (np.floor((indices + n) * share).astype(np.int64) for n in (0, 1))
        taken = after > before
        yield places[taken], before[taken]
        places, indices = places[~taken], (indices - before)[~taken]


def interleaved_counts(total: int, weights: Sequence[float]) -> Iterator[int]:
    """How many of the first `total` examples `interleaved` gives to each source."""
    for source, weight in enumerate(weights):
        yield (count := int(total * (weight / sum(weights[source:]))))
        total -= count
