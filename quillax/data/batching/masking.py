"""Masked-token prediction (Devlin et al. 2019)."""

import numpy as np

from quillax.batch import UNSCORED, Batch, Tokens
from quillax.data.batching.shuffle import splitmix64
from quillax.tokenizers.tokenizer import Tokenizer

MASKING_RATE = 0.15


def masked(tokens: Tokens, tokenizer: Tokenizer, row_numbers: np.ndarray, seed: int = 0) -> Batch:
    """Choose 15% of each row's text. Of those, hide 80%, swap 10% at random, and leave 10%.

    The choice follows from the seed and the row's number alone.
    """
    ids, is_text = tokens.ids, tokenizer.byte_lengths > 0
    keys = splitmix64(splitmix64(np.array([seed])) + row_numbers.astype(np.uint64))
    order = splitmix64(keys[:, None] + np.arange(ids.shape[1], dtype=np.uint64))
    draw = splitmix64(order)

    eligible = is_text[ids]
    count = np.maximum(1, np.round(MASKING_RATE * eligible.sum(axis=1, keepdims=True)))
    ranks = np.lexsort((order, ~eligible)).argsort(axis=1)
    chosen = eligible & (ranks < count)

    words = np.flatnonzero(is_text)
    swapped = words[draw // 10 % np.uint64(len(words))]
    shown = np.select([draw % 10 < 8, draw % 10 == 8], [tokenizer.mask_id, swapped], ids)
    inputs = np.where(chosen, shown, ids).astype(np.int32)
    return Batch(tokens._replace(ids=inputs), np.where(chosen, ids, UNSCORED).astype(np.int32))
