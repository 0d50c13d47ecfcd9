"""One text through the model, and the tokens that it finds likeliest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quillax.batch import PADDING, Tokens
from quillax.config import ModelConfig
from quillax.config.settings import Count, NonNegative, Setting
from quillax.data.batching.packing import round_length
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import Tokenizer

SHORTEST_ROW = 16


@dataclass(frozen=True)
class Candidate:
    token_id: int
    logit: float
    probability: float
    text: str


def padded_row(
    model: ModelConfig, ids: Sequence[int], source: Sequence[int] | None = None
) -> Tokens:
    """A batch of one row, padded to a round length so that few shapes are compiled."""
    if len(ids) > model.context:
        raise InputError(
            f"The text has {len(ids):,} tokens, but the model's context is {model.context:,}. "
            "Shorten it."
        )
    shape = 1, round_length(len(ids), model.context, SHORTEST_ROW)
    row, positions = np.zeros(shape, np.int32), np.full(shape, PADDING, np.int32)
    row[0, : len(ids)] = ids
    positions[0, : len(ids)] = range(len(ids))
    return Tokens(row, positions, source=None if source is None else padded_row(model, source))


def encode_with_masks(tokenizer: Tokenizer, text: str, mask: str) -> list[int]:
    """A mask stands for one token. A word's token includes the space before it."""
    if not mask or mask not in text:
        raise InputError(f"The text has no {mask or 'mask'} to fill in.")
    *before, last = text.split(mask)
    ids: list[int] = []
    for piece in before:
        piece = piece if tokenizer.is_bytes else piece.removesuffix(" ")
        ids += [*tokenizer.encode(piece, continues=bool(ids)), tokenizer.mask_id]
    return ids + tokenizer.encode(last, continues=True)


def top_candidates(
    tokenizer: Tokenizer, logits: np.ndarray, top: int, temperature: float = 1.0
) -> list[Candidate]:
    """The `top` tokens by softmax(logits / temperature), over those that can be generated."""
    top = Setting("top", Count, None, "").check(top)
    temperature = Setting("temperature", NonNegative, None, "").check(temperature)
    ids = np.flatnonzero(tokenizer.can_be_generated)
    ids = ids[np.argsort(-logits[ids], kind="stable")]
    if temperature:
        with np.errstate(over="ignore"):  # A tiny temperature sends the others to -inf.
            weights = np.exp((logits[ids].astype(float) - logits[ids[0]]) / temperature)
    else:
        weights = np.where(ids == ids[0], 1.0, 0.0)
    probabilities = weights / weights.sum()
    return [
        Candidate(token, float(logits[token]), probability, tokenizer.spelling([token]))
        for token, probability in zip(ids[:top].tolist(), probabilities[:top].tolist(), strict=True)
    ]
