"""The order of a first epoch, after ancestors have read part of the source in other orders.

Another row length or seed shuffles a source anew, so a run cannot simply go on from where its
parent stopped. It reads first the windows of which the fewest tokens have been read.
"""

from collections.abc import Sequence

import numpy as np

from quillax.data.batching.position import EarlierOrder
from quillax.data.batching.shuffle import permuted, splitmix64, unpermuted

# The shuffled windows are sorted this many at a time, so the cost does not grow with the corpus.
BLOCK = 2**18


def epoch_keys(seed: int, fingerprint: str, epochs: np.ndarray) -> np.ndarray:
    """A source keeps its order wherever it stands in a mixture."""
    key = splitmix64(splitmix64(np.array([seed])) + np.uint64(int(fingerprint, 16)))
    return splitmix64(key + epochs.astype(np.uint64))


class FirstEpoch:
    def __init__(
        self,
        fingerprint: str,
        tokens: int,
        row_length: int,
        seed: int,
        earlier: Sequence[EarlierOrder],
    ) -> None:
        self.tokens, self.row_length = tokens, row_length
        self.size = -(-tokens // row_length)
        self._key = epoch_keys(seed, fingerprint, np.zeros(1))
        self._sorted: dict[int, np.ndarray] = {}
        # Each ancestor's order, oldest first, and how far it got.
        self._ancestors: list[tuple[FirstEpoch, int]] = []
        if earlier:
            *before, last = earlier
            parent = FirstEpoch(fingerprint, tokens, last.row_length, last.seed, before)
            self._ancestors = [*parent._ancestors, (parent, last.examples)]

    def windows(self, indices: np.ndarray) -> np.ndarray:
        """The window that comes at each place."""
        blocks, offsets = np.divmod(indices, BLOCK)
        windows = np.empty_like(indices)
        for block in np.unique(blocks).tolist():
            windows[blocks == block] = self._block(block)[offsets[blocks == block]]
        return windows

    def _block(self, number: int) -> np.ndarray:
        if number not in self._sorted:
            places = np.arange(number * BLOCK, min((number + 1) * BLOCK, self.size))
            windows = permuted(places, self.size, self._keys(places))
            self._sorted = {number: windows[np.argsort(self._tokens_read(windows), kind="stable")]}
        return self._sorted[number]

    def _tokens_read(self, windows: np.ndarray) -> np.ndarray:
        """How many of each window's tokens the ancestors read, added up over them."""
        total = np.zeros(len(windows), np.int64)
        ends = (windows + 1) * self.row_length
        for ancestor, count in self._ancestors:
            starts = windows * self.row_length
            while (starts < ends).any():
                at = starts % self.tokens  # The last window runs on into the first.
                theirs = at // ancestor.row_length
                border = np.minimum((theirs + 1) * ancestor.row_length, self.tokens)
                overlap = np.minimum(border - at, ends - starts)
                total += np.where(ancestor._is_among_first(theirs, count), overlap, 0)
                starts = starts + overlap
        return total

    def _is_among_first(self, windows: np.ndarray, count: int) -> np.ndarray:
        if count >= self.size:
            return np.ones(len(windows), bool)
        block, rest = divmod(count, BLOCK)
        in_whole_blocks = unpermuted(windows, self.size, self._keys(windows)) < block * BLOCK
        return in_whole_blocks | np.isin(windows, self._block(block)[:rest])

    def _keys(self, like: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self._key, like.shape)
