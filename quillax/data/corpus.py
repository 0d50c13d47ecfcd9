"""From data settings to tokens that are ready to read: sources to train on, and held-out text."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quillax.config import DataConfig
from quillax.data import holdout
from quillax.data.packing import PackedRows
from quillax.data.preparation import prepared_in_cache
from quillax.data.sources import Found, SourceFile, apart_from, find
from quillax.data.store import VALIDATION_FOLDER, Store, fingerprint
from quillax.data.stream import Stream
from quillax.data.token_files import is_validation, open_token_file
from quillax.data.tokenizer import Tokenizer
from quillax.data.vocabularies import STOCK_SIZES, load_tokenizer
from quillax.errors import InputError
from quillax.files import shown


class Source(NamedTuple):
    name: str
    weight: float
    tokens: Stream | PackedRows


@dataclass(frozen=True)
class Corpus:
    """Weights sum to 1. The fingerprint changes if any training or held-out token does."""

    tokenizer: Tokenizer
    sources: list[Source]
    validation: list[Source]
    fingerprint: str
    fingerprints: list[str]
    """One for each source."""
    packed_length: int | None = None
    """If the sources are chats or pairs, the length of their rows."""


def open_corpus(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """Find, tokenize if need be, and split the data. `tokenizer` overrides the settings'."""
    contents = _sources(config)  # Every path is checked before any is tokenized.
    given = None
    if isinstance(config.validation, str):
        given = _Contents.at([config.validation], held_out=True)
    tokenizer = tokenizer or _tokenizer_for(config, contents)

    sources, validation, held_marks = [], [], []
    marks: list[str] = []
    for each, weight in zip(contents, config.shares, strict=True):
        if given:
            each.found.documents = apart_from(each.found.documents, given.found.documents)
            each.found.token_files = apart_from(each.found.token_files, given.found.token_files)
        own = each.own_validation(needed=config.validation is None)
        kept = own if config.validation is None else config.validation
        files, mark = each.tokenized(config, tokenizer)
        if mark in marks:
            twin = contents[marks.index(mark)].name
            raise InputError(f"{each.name} has the same tokens as {twin}. Give it once.")
        marks.append(mark)
        train, held = Stream([file.tokens for file in files]), None
        if isinstance(kept, _Contents):
            held, mark = kept.stream(config, tokenizer)
            held_marks.append(mark)
        elif kept != 0 and not isinstance(kept, str):
            train, held = holdout.split(files, kept, tokenizer)
            if not len(held):
                raise InputError(
                    f"{each.name} has {len(train):,} tokens, which leaves 0 for validation, and at "
                    "least 1 is needed. Add text, or raise --data.validation."
                )
        sources.append(Source(each.name, weight, train))
        if held:
            validation.append(Source(each.name, weight, held))
    if given:
        held, mark = given.stream(config, tokenizer)
        validation.append(Source(given.name, 1.0, held))
        held_marks.append(mark)
    # The model is about to learn that this token ends a document.
    tokenizer = tokenizer.also_stopping_at(tokenizer.end_of_text)
    return Corpus(tokenizer, sources, validation, " ".join(marks + held_marks), marks)


def open_tokens(paths: Sequence[str], config: DataConfig, tokenizer: Tokenizer) -> Stream:
    """All tokens at these paths, to be scored: of a dataset folder, its validation split."""
    return _Contents.at(paths, held_out=True).stream(config, tokenizer)[0]


def source_name(paths: Sequence[str]) -> str:
    return shown(paths[0]) + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")


class Size(NamedTuple):
    name: str
    tokens: int
    is_exact: bool


def source_sizes(config: DataConfig) -> list[Size]:
    """Each source's training tokens, without tokenizing: raw text is judged by its files' sizes."""
    contents, sizes = _sources(config), []
    fraction = 0.0 if isinstance(config.validation, str) else config.validation
    if not any(each.found.documents for each in contents):
        corpus = open_corpus(dataclasses.replace(config, validation=fraction))
        return [Size(source.name, len(source.tokens), True) for source in corpus.sources]
    bytes_per_token = 1 if vocabulary_size(config) < 300 else 4
    for each in contents:
        expanded = (
            f.size * (3 if f.compression or f.kind == "parquet" else 1)
            for f in each.found.documents
        )
        tokens = sum(expanded) / bytes_per_token + sum(f.size // 2 for f in each.found.token_files)
        tokens += sum(part.tokens for store in each.stores for part in store.manifest.parts)
        held = fraction
        if held is None:
            held = 0 if each.found.validation else holdout.default_fraction(tokens)
        sizes.append(Size(each.name, round(tokens * (1 - held)), False))
    return sizes


def vocabulary_size(config: DataConfig) -> int:
    """Known without a download."""
    contents = _sources(config) if config.paths and not config.tokenizer else []
    is_prepared = any(each.stores for each in contents)
    name = config.tokenizer or (None if is_prepared else config.default_tokenizer)
    return STOCK_SIZES.get(name or "") or _tokenizer_for(config, contents).vocab_size


def _sources(config: DataConfig) -> list["_Contents"]:
    if config.weights and config.paths:
        return [_Contents.at([path]) for path in config.paths]
    return [_Contents.at(config.paths)]


def _tokenizer_for(config: DataConfig, contents: list["_Contents"]) -> Tokenizer:
    if config.tokenizer:
        return load_tokenizer(config.tokenizer)
    for store in (store for each in contents for store in each.stores):
        return store.tokenizer
    if config.default_tokenizer:
        return load_tokenizer(config.default_tokenizer)
    for file in (file for each in contents for file in each.found.token_files):
        raise InputError(
            f"{shown(file.location)} does not say which tokenizer made it. "
            "Name that one, as in --data.tokenizer gpt2."
        )
    return load_tokenizer("bytes")


@dataclass
class _Contents:
    """What the paths of one source hold."""

    name: str
    found: Found
    stores: list[Store]

    @classmethod
    def at(cls, paths: Sequence[str], *, held_out: bool = False) -> "_Contents":
        found = find(paths, held_out=held_out)
        return cls(source_name(paths), found, [Store.open(folder) for folder in found.prepared])

    def own_validation(self, *, needed: bool) -> "_Contents | float | None":
        """Take out what the data itself sets aside: a split, val.bin, or `prepare`'s choice."""
        held: list[SourceFile] = list(filter(is_validation, self.found.token_files))
        if 0 < len(held) < len(self.found.token_files):
            rest = [file for file in self.found.token_files if not is_validation(file)]
            self.found = dataclasses.replace(self.found, token_files=rest)
            return _Contents(self.name, Found(token_files=held), [])
        if self.found.validation:
            return _Contents(self.name, Found(documents=self.found.validation), [])
        choices = [store.manifest.validation for store in self.stores if needed]
        if len(set(choices)) > 1:
            raise InputError(
                f"The folders in {self.name} were prepared with different data.validation. "
                "Choose one with --data.validation."
            )
        choice = choices[0] if choices else None
        if isinstance(choice, str):
            return _Contents.at([str(store.folder / VALIDATION_FOLDER) for store in self.stores])
        return choice

    def stream(self, config: DataConfig, tokenizer: Tokenizer) -> tuple[Stream, str]:
        files, mark = self.tokenized(config, tokenizer)
        return Stream([file.tokens for file in files]), mark

    def tokenized(
        self, config: DataConfig, tokenizer: Tokenizer
    ) -> tuple[list[holdout.Indexed], str]:
        """The token files, and their fingerprint."""
        for store in self.stores:
            if store.tokenizer.fingerprint != tokenizer.fingerprint:
                raise InputError(
                    f"{store.folder} was prepared with the tokenizer {store.tokenizer}, but the "
                    f"model's is {tokenizer}. Prepare the data again with the model's."
                )
        stores = self.stores
        if self.found.documents:
            stores = [*stores, prepared_in_cache(self.found.documents, config, tokenizer)]
        files, checksums = [], []
        for store in stores:
            for part in store.manifest.parts:
                files.append(
                    holdout.Indexed(store.tokens(part), store.index(part), part.lowest_hash)
                )
                checksums.append((part.tokens, part.checksum))
        for file in self.found.token_files:
            tokens, checksum = open_token_file(file, tokenizer)
            files.append(holdout.Indexed(tokens))
            checksums.append((tokens.length, checksum))
        return files, fingerprint(tokenizer, checksums)
