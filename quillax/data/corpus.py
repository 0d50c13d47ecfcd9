"""From data settings to tokens that are ready to read: sources to train on, and held-out text."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from quillax.common.files import shown
from quillax.config import DataConfig
from quillax.data.batching.packing import PackedRows
from quillax.data.reading.sources import Found, SourceFile, apart_from, find
from quillax.data.storage import holdout
from quillax.data.storage.preparation import prepared_in_cache
from quillax.data.storage.store import VALIDATION_FOLDER, Store, fingerprint
from quillax.data.storage.stream import TokenStream
from quillax.data.storage.token_files import is_validation, open_token_files
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import Tokenizer
from quillax.tokenizers.vocabularies import STOCK_SIZES, load_tokenizer


class CorpusSource(NamedTuple):
    name: str
    weight: float
    tokens: TokenStream | PackedRows


@dataclass(frozen=True)
class Corpus:
    """Weights sum to 1. The fingerprint and the digests change if any token does."""

    tokenizer: Tokenizer
    sources: list[CorpusSource]
    validation: list[CorpusSource]
    fingerprint: str
    fingerprints: list[str]
    """One for each source."""
    packed_length: int | None = None
    """If the sources are chats or pairs, the length of their rows."""
    digests: dict[str, str] = field(default_factory=dict)
    """Hashes of the .bin files, of which the fingerprint covers only a few samples."""

    def check_digests(self, recorded: Mapping[str, str]) -> None:
        """Refuse .bin files that differ from those of a run with the same fingerprint."""
        if any(recorded.get(key, digest) != digest for key, digest in self.digests.items()):
            names = ", ".join(source.name for source in self.sources)
            raise InputError(
                f"This run was trained on other data: a token file of {names} or of its validation "
                "data is damaged or has changed.\nRestore it to resume, or name a new folder."
            )


def open_corpus(
    config: DataConfig, tokenizer: Tokenizer | None = None, *, verify: bool = True
) -> Corpus:
    """Find, tokenize if need be, and split the data. `tokenizer` overrides the settings'.

    `verify` hashes the token files that have no hashes yet, which takes a pass over them.
    """
    contents = _sources(config)  # Every path is checked before any is tokenized.
    given = None
    if isinstance(config.validation, str):
        given = _Contents.at([config.validation], held_out=True)
    tokenizer = tokenizer or _tokenizer_for(config, contents)

    sources, validation = [], []
    trained: list[_Tokens] = []
    held_out: list[_Tokens] = []
    for each, weight in zip(contents, config.shares, strict=True):
        if given:
            each.found.documents = apart_from(each.found.documents, given.found.documents)
            each.found.token_files = apart_from(each.found.token_files, given.found.token_files)
        own = each.own_validation(needed=config.validation is None)
        to_hold_out = own if config.validation is None else config.validation
        tokens = each.tokenized(config, tokenizer, verify)
        for twin, earlier in zip(contents, trained, strict=False):
            if earlier.fingerprint == tokens.fingerprint:
                raise InputError(f"{each.name} has the same tokens as {twin.name}. Give it once.")
        trained.append(tokens)
        train, held = tokens.stream(), None
        if isinstance(to_hold_out, _Contents):
            held_out.append(to_hold_out.tokenized(config, tokenizer, verify))
            held = held_out[-1].stream()
        elif to_hold_out != 0 and not isinstance(to_hold_out, str):
            train, held = holdout.split(tokens.files, to_hold_out, tokenizer)
            if not len(held):
                raise InputError(
                    f"{each.name} has {len(train):,} tokens, which leaves 0 for validation, and at "
                    "least 1 is needed. Add text, or raise --data.validation."
                )
        sources.append(CorpusSource(each.name, weight, train))
        if held:
            validation.append(CorpusSource(each.name, weight, held))
    if given:
        held_out.append(given.tokenized(config, tokenizer, verify))
        validation.append(CorpusSource(given.name, 1.0, held_out[-1].stream()))
    fingerprints = [tokens.fingerprint for tokens in trained + held_out]
    digests = {
        f"{number} {extent}": digest
        for number, tokens in enumerate(trained + held_out)
        for extent, digest in tokens.digests.items()
    }
    # The model is about to learn that this token ends a document.
    tokenizer = tokenizer.also_stopping_at(tokenizer.end_of_text)
    return Corpus(
        tokenizer,
        sources,
        validation,
        " ".join(fingerprints),
        fingerprints[: len(trained)],
        digests=digests,
    )


def open_tokens(paths: Sequence[str], config: DataConfig, tokenizer: Tokenizer) -> TokenStream:
    """All tokens at these paths, to be scored: of a dataset folder, its validation split."""
    return _Contents.at(paths, held_out=True).tokenized(config, tokenizer).stream()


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
        corpus = open_corpus(dataclasses.replace(config, validation=fraction), verify=False)
        return [Size(source.name, len(source.tokens), True) for source in corpus.sources]
    bytes_per_token = 1 if vocabulary_size(config) < 300 else 4
    for each in contents:
        tokens = sum(map(_text_bytes, each.found.documents)) / bytes_per_token
        tokens += sum(file.size // 2 for file in each.found.token_files)
        tokens += sum(part.tokens for store in each.stores for part in store.manifest.parts)
        held = fraction
        if held is None:
            held = 0 if each.found.validation else holdout.default_fraction(tokens)
        sizes.append(Size(each.name, round(tokens * (1 - held)), False))
    return sizes


def _text_bytes(file: SourceFile) -> int:
    """An estimate. Text compresses to about a third."""
    return 3 * file.size if file.compression or file.kind == "parquet" else file.size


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
    stores = [store for each in contents for store in each.stores]
    if stores and not config.tokenizer:
        return stores[0].tokenizer
    token_files = [file for each in contents for file in each.found.token_files]
    if token_files and not (config.tokenizer or config.default_tokenizer):
        raise InputError(
            f"{shown(token_files[0].location)} does not say which tokenizer made it. "
            "Name that one, as in --data.tokenizer gpt2."
        )
    return load_tokenizer(config.tokenizer_name)


class _Tokens(NamedTuple):
    files: list[holdout.Indexed]
    fingerprint: str
    digests: dict[str, str]

    def stream(self) -> TokenStream:
        return TokenStream([file.tokens for file in self.files])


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
            split = Found()
            for file in self.found.validation:
                split.add(file)
            return _Contents(self.name, split, [])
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

    def tokenized(self, config: DataConfig, tokenizer: Tokenizer, verify: bool = True) -> _Tokens:
        for store in self.stores:
            if store.tokenizer.fingerprint != tokenizer.fingerprint:
                raise InputError(
                    f"{store.folder} was prepared with the tokenizer {store.tokenizer}, but the "
                    f"model's is {tokenizer}. Prepare the data again with the model's."
                )
        stores = self.stores
        if self.found.documents:
            stores = [*stores, prepared_in_cache(self.found.documents, config, tokenizer)]
        files = [file for store in stores for file in store.files(verify=verify)]
        checksums = [part.checksum for store in stores for part in store.manifest.parts]
        given = open_token_files(self.found.token_files, tokenizer, verify=verify)
        files += map(holdout.Indexed, given.files)
        lengths = [file.tokens.length for file in files]
        pieces = list(zip(lengths, checksums + given.checksums, strict=True))
        return _Tokens(files, fingerprint(tokenizer, pieces), given.digests)
