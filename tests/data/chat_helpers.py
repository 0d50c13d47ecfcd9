"""What training would read and score in a file of chats."""

import numpy as np

import quillax
from quillax.batch import UNSCORED
from quillax.data.packed_corpus import open_data
from tests.helpers import toy_config

BYTES = quillax.load_tokenizer("bytes")


def open_chats(path, tokenizer=BYTES, context=512, **data):
    settings = {"model": {"context": context}, "data": {"validation": 0, **data}}
    return open_data(toy_config(path, **settings), tokenizer)


def scored_spans(corpus):
    """The ids of each scored stretch of the rows, after those of everything that it attends to."""
    rows = corpus.sources[0].tokens
    tokens, targets = rows.batch(rows.rows)
    spans = []
    for ids, positions, own in zip(tokens.ids, tokens.positions, targets, strict=True):
        edges = np.flatnonzero(np.diff(own != UNSCORED, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            spans.append(
                (ids[start - positions[start] : start + 1].tolist(), own[start:end].tolist())
            )
    return sorted(spans, key=lambda span: len(span[0]))


def scored_texts(corpus):
    return [tuple(map(corpus.tokenizer.spelling, span)) for span in scored_spans(corpus)]
