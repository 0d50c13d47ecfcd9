"""What the data hands to the model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import jax
    import numpy as np

UNSCORED = -1
"""The target of a token that adds nothing to the loss."""

PADDING = -1
"""The position of a token that must not enter the cache."""


type IntArray = np.ndarray | jax.Array
"""NumPy's on the host, and JAX's inside a compiled function."""


class Tokens(NamedTuple):
    """Integer arrays of shape [batch, sequence].

    A token attends to those of its own segment at its own position or before. With no positions
    they count from 0, and with no segments each row is a single segment. A token also attends to
    the segment that `prefix_segments` names, so that several continuations can share a prefix.
    In an encoder-decoder, each segment also attends to the same segment of the `source`.
    """

    ids: IntArray
    positions: IntArray | None = None
    segments: IntArray | None = None
    prefix_segments: IntArray | None = None
    source: "Tokens | None" = None


class Batch(NamedTuple):
    """Tokens, and the id that should follow each."""

    tokens: Tokens
    targets: IntArray


def common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of two sequences' common prefix."""
    differences = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
