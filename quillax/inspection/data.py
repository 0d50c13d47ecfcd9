"""A look at what the model is fed. This module does not import JAX."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from quillax.batch import UNSCORED
from quillax.common.files import PathLike, shown
from quillax.config import DataConfig
from quillax.data.batching.batches import Batches
from quillax.data.corpus import open_tokens
from quillax.data.reading.documents import sample_pieces
from quillax.data.reading.sources import find
from quillax.errors import InputError
from quillax.saved.run_folder import RunFolder
from quillax.tokenizers.tokenizer import Tokenizer
from quillax.train.recorded_data import recorded_corpus

SAMPLE_BYTES = 2**24


@dataclass(frozen=True)
class Density:
    """A tokenizer's compression rate on a sample of one source."""

    source: str
    characters: int
    bytes: int
    tokens: int
    bytes_per_token: float
    tokens_per_character: float


@dataclass(frozen=True)
class Example:
    """One row of a batch: its inputs, and then the last target if that follows them."""

    source: str
    token_ids: list[int]
    text: str
    scored_text: str
    """Its targets alone. Of chats, those are the assistant's turns."""
    source_text: str | None = None
    """What an encoder-decoder's encoder reads."""
    spelled_markers: tuple[str, ...] = ()
    """Special tokens that the row only spells, in ordinary tokens. In `text` they look the same."""


def density(tokenizer: Tokenizer, path: str, config: DataConfig) -> Density:
    found = find([path])
    if found.documents:
        pieces = sample_pieces(found.documents, config, SAMPLE_BYTES)
        encode = (
            tokenizer.encode_with_special if config.special_tokens == "parse" else tokenizer.encode
        )
        blocks = (np.array(encode(piece.decode()), int) for piece in pieces)
    else:
        stored = itertools.islice(open_tokens([path], config, tokenizer).blocks(), 16)
        blocks = (block[block != tokenizer.end_of_text] for block in stored)
    characters = size = tokens = 0
    for block in blocks:
        content = np.frombuffer(tokenizer.decode_bytes(block.tolist()), np.uint8)
        characters += int(np.sum(content >> 6 != 0b10))  # All but UTF-8's continuation bytes.
        size, tokens = size + len(content), tokens + len(block)
    if not characters:
        raise InputError(f"{shown(path)} is empty: it holds no text.")
    return Density(shown(path), characters, size, tokens, size / tokens, tokens / characters)


def batch_of(run_folder: PathLike, step: int, **moved: Any) -> list[Example]:
    """What a run reads at a step. `moved` are data settings that say where its data is now."""
    if not 1 <= step <= 10**12:
        raise InputError(f"step is {step:,}, but must be from 1 to 10^12.")
    run = RunFolder(run_folder).read()
    corpus = recorded_corpus(run, **moved)
    batches = Batches(corpus, run.config, run.history.position)
    tokens, targets = batches.at(step)
    examples = []
    for row, (source, own) in enumerate(zip(batches.sources(step), targets, strict=True)):
        ids, scored = tokens.ids[row].tolist(), own[own != UNSCORED].tolist()
        if run.config.model.is_causal:
            last = np.flatnonzero(own != UNSCORED)[-1]  # Only padding comes after it.
            ids = [*ids[: last + 1], scored[-1]]
        text, scored_text = run.tokenizer.spelling(ids), run.tokenizer.spelling(scored)
        source_text = None
        if tokens.source:
            source_text = run.tokenizer.spelling(
                np.trim_zeros(np.asarray(tokens.source.ids[row]), "b")
            )
        name, spelled = corpus.sources[source].name, _spelled_markers(run.tokenizer, ids)
        examples.append(Example(name, ids, text, scored_text, source_text, spelled))
    return examples


def _spelled_markers(tokenizer: Tokenizer, ids: list[int]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tokenizer.special_pattern.findall(tokenizer.decode(ids))))
