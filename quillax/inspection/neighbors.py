"""The tokens whose embeddings are nearest to a word's, or to a sum of words'."""

import re
from dataclasses import dataclass

import numpy as np

from quillax.config.settings import Count, Setting
from quillax.errors import InputError
from quillax.language_model import LanguageModel
from quillax.tokenizers.tokenizer import Tokenizer

_OPERATOR = re.compile(r"\s+([-+\u2212])\s+")


@dataclass(frozen=True)
class Point:
    """`x` and `y` are along the points' first two principal components."""

    token_ids: list[int]
    similarity: float
    """The cosine with the sum."""
    x: float
    y: float
    text: str


@dataclass(frozen=True)
class Neighborhood:
    terms: list[Point]
    neighbors: list[Point]


def neighbors(lm: LanguageModel, expression: str, top: int = 10) -> Neighborhood:
    """For "king" or "king - man + woman". The terms, in any case or spacing, are left out."""
    top, tokenizer = Setting("top", Count, None, "").check(top), lm.tokenizer
    parts = _OPERATOR.split(expression.strip())
    words, signs = parts[::2], [1, *(1 if sign == "+" else -1 for sign in parts[1::2])]
    if not all(words):
        raise InputError('Give a word, or a sum such as "king - man + woman".')
    table = _unit(np.asarray(lm.params["embedding"])[: tokenizer.vocab_size])
    terms = [_ids(tokenizer, word) for word in words]
    vectors = _unit(np.array([table[ids].mean(axis=0) for ids in terms]))
    total = _unit(signs @ vectors).astype(np.float32)

    given = {word.casefold() for word in words}
    nearest: list[int] = []
    for token in np.argsort(-table @ total, kind="stable").tolist():
        if tokenizer.tokens[token] and tokenizer.decode([token]).strip().casefold() not in given:
            nearest.append(token)
        if len(nearest) == top:
            break

    labels = terms + [[token] for token in nearest]
    vectors = np.concatenate([vectors, table[nearest]])
    rows = zip(labels, (vectors @ total).tolist(), _pca_2d(vectors).tolist(), strict=True)
    points = [Point(ids, cosine, x, y, tokenizer.spelling(ids)) for ids, cosine, (x, y) in rows]
    return Neighborhood(points[: len(terms)], points[len(terms) :])


def _pca_2d(vectors: np.ndarray) -> np.ndarray:
    """Coordinates on the first two principal components, with zeros if there is only one."""
    left, singular_values, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    coordinates = (left * singular_values)[:, :2]
    return np.pad(coordinates, ((0, 0), (0, 2 - coordinates.shape[1])))


def _ids(tokenizer: Tokenizer, word: str) -> list[int]:
    """The word with its leading space, as in a sentence, unless that takes more tokens."""
    return min((tokenizer.encode(each, continues=True) for each in (f" {word}", word)), key=len)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30)
