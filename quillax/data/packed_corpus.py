"""From files of conversations or of pairs to packed rows, for training and for scoring."""

import dataclasses
import hashlib

import numpy as np

from quillax.chat.chat_template import with_template
from quillax.chat.layouts import is_chat
from quillax.config import Config, DataConfig, ModelConfig
from quillax.data.batching.chat_rows import SHORTEST_ROW, ChatReader, Record
from quillax.data.batching.packing import PackedRows, round_length
from quillax.data.batching.pairs import PairReader
from quillax.data.batching.version_1_chats import Version1ChatReader, is_version_1_chat
from quillax.data.corpus import Corpus, CorpusSource, open_corpus, open_tokens, source_name
from quillax.data.reading.conversations import holds_chats
from quillax.data.reading.sources import apart_from, current_rules, find
from quillax.data.storage import holdout
from quillax.data.storage.preparation import text_files
from quillax.data.storage.stream import TokenStream
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import END_OF_TURN, Tokenizer
from quillax.tokenizers.vocabularies import load_tokenizer

LONGEST_DEFAULT_ROW = 4096


def open_data(config: Config, tokenizer: Tokenizer | None = None, *, verify: bool = True) -> Corpus:
    """A run's data, whether it is text, chats or pairs. See `open_corpus` for `verify`."""
    data = config.data
    if not is_packed(data, config.model):
        return _open_text(data, tokenizer, verify)
    frozen = config.model.lora_rank or config.optimizer.freeze_embeddings
    tokenizer = tokenizer or load_tokenizer(data.tokenizer_name)
    asked = config.train.sequence_length
    limit = asked or min(config.model.context, LONGEST_DEFAULT_ROW)
    reader = _reader(data, config.model, tokenizer, limit, trains_embeddings=not frozen)

    given = text_files([data.validation], held_out=True) if isinstance(data.validation, str) else []
    training, held_out = [], []
    groups = [(path,) for path in data.paths] if data.weights else [data.paths]
    for paths, weight in zip(groups, data.shares, strict=True):
        name = source_name(paths)
        kept, held = reader.read(name, apart_from(text_files(paths), given)), list[Record]()
        if data.validation is None and (split := find(paths, quietly=True).validation):
            held = reader.read(f"{name} (validation)", split)
        elif not isinstance(data.validation, str):
            kept, held = _split(kept, data.validation)
        if not kept or (not held and data.validation and not given):
            raise InputError(
                f"{name} has too few different records to hold some out. "
                "Add more, or set --data.validation 0."
            )
        training.append((name, weight, kept))
        if held:
            held_out.append((name, weight, held))
    if given:
        name = source_name([str(data.validation)])
        held_out.append((name, 1.0, reader.read(name, given)))

    length = asked or reader.row_length
    sources, fingerprints = [], []
    for name, weight, records in training + held_out:
        rows = _packed(reader, records, length)
        sources.append(CorpusSource(name, weight, rows))
        fingerprints.append(_digest([rows.rows]))
    tokenizer = reader.trained_tokenizer if isinstance(reader, ChatReader) else reader.tokenizer
    return Corpus(
        tokenizer,
        sources=sources[: len(training)],
        validation=sources[len(training) :],
        fingerprint=" ".join(fingerprints),
        fingerprints=fingerprints[: len(training)],
        packed_length=length,
    )


def _open_text(data: DataConfig, tokenizer: Tokenizer | None, verify: bool) -> Corpus:
    """If the text is chats in ChatML, the model gets that template, and ends its turns."""
    corpus = open_corpus(data, tokenizer, verify=verify)
    end_of_turn = corpus.tokenizer.special.get(END_OF_TURN)
    if data.special_tokens == "parse" and end_of_turn is not None:
        streams = (
            source.tokens for source in corpus.sources if isinstance(source.tokens, TokenStream)
        )
        if any(end_of_turn in next(stream.blocks()) for stream in streams):
            chatting = with_template(corpus.tokenizer).also_stopping_at(end_of_turn)
            return dataclasses.replace(corpus, tokenizer=chatting)
    return corpus


def open_for_scoring(
    config: DataConfig, model: ModelConfig, tokenizer: Tokenizer, context: int
) -> tuple[TokenStream | PackedRows, int]:
    """Everything at `config.paths`, and the shortest round row that loses nothing of `context`."""
    if not is_packed(config, model):
        tokens = open_tokens(config.paths, config, tokenizer)
        return tokens, round_length(len(tokens), context, SHORTEST_ROW)
    reader = _reader(config, model, tokenizer, context)
    records = reader.read(source_name(config.paths), text_files(config.paths, held_out=True))
    return _packed(reader, records, reader.row_length), reader.row_length


def is_packed(data: DataConfig, model: ModelConfig) -> bool:
    """Whether the data is chats or pairs, which are packed into rows."""
    if data.targets or data.validation_targets:
        model.require("data.targets", "encoder-decoder")
    if model.has_source:
        return True
    is_chat_record = is_version_1_chat if current_rules() == 1 else is_chat
    if found := holds_chats(data.paths, data, is_chat_record):
        model.require("A file of chats", "decoder")
    return found


def _reader(
    data: DataConfig,
    model: ModelConfig,
    tokenizer: Tokenizer,
    limit: int,
    *,
    trains_embeddings: bool = True,
) -> "ChatReader | PairReader":
    if model.has_source:
        return PairReader(tokenizer, data, limit)
    reader = Version1ChatReader if current_rules() == 1 else ChatReader
    return reader(with_template(tokenizer, trains_embeddings=trains_embeddings), data, limit)


def _packed(reader: ChatReader | PairReader, records: list[Record], length: int) -> PackedRows:
    """In the order of their hashes, so that a sorted file gives mixed rows."""
    return reader.pack(sorted(records, key=_digest), length)


def _split(records: list[Record], fraction: float | None) -> tuple[list[Record], list[Record]]:
    """Those with the lowest hashes are held out, so copies stay together."""
    hashes = list(map(_digest, records))
    distinct = sorted(set(hashes))
    if fraction is None:
        tokens = sum(len(example) for record in records for example in record)
        count = round(holdout.default_fraction(tokens) * len(distinct))
    else:
        count = max(1, round(fraction * len(distinct))) if fraction else 0
    lowest = set(distinct[:count])
    training = [record for record, own in zip(records, hashes, strict=True) if own not in lowest]
    held_out = [record for record, own in zip(records, hashes, strict=True) if own in lowest]
    return training, held_out


def _digest(arrays: list[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
