"""What the data hands to the model."""

from typing import Any, NamedTuple

UNSCORED = -1
"""The target of a token that adds nothing to the loss."""

PADDING = -1
"""The position of a token that must not enter the cache."""


class Tokens(NamedTuple):
    """Integer arrays of shape [batch, sequence].

    A token attends to those of its own segment at its own position or before. With no
    positions they count from 0, and with no segments each row is one.
    """

    ids: Any
    positions: Any = None
    segments: Any = None


class Batch(NamedTuple):
    """Tokens, and the id that should follow each."""

    tokens: Tokens
    targets: Any
