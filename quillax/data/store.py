"""Prepared data on disk. docs/formats.md is the specification."""

import contextlib
import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Annotated, ClassVar

import msgspec
import numpy as np
from upath import UPath

from quillax.data.stream import ArrayFile
from quillax.data.tokenizer import Tokenizer
from quillax.data.vocabularies import load_tokenizer
from quillax.errors import InputError
from quillax.files import reading
from quillax.records import atomic_writer, read_record, write_record

MANIFEST_FILE = "manifest.json"
PARTS_FOLDER = "parts"
VALIDATION_FOLDER = "validation"

INDEX_ROW = np.dtype([("hash", "<u8"), ("start", "<u8"), ("length", "<u8")])

_MODULUS = 2**64
_BASE = 0x9E3779B97F4A7C15
_POWERS = np.cumprod(np.r_[np.uint64(1), np.full(2**16 - 1, _BASE, np.uint64)])


class Part(msgspec.Struct):
    """Whole documents, each after an end-of-text token."""

    name: str
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0
    checksum: int = 0
    lowest_hash: int = 2**32
    ends_unit: bool = False


class Manifest(msgspec.Struct):
    """Written last: a folder is complete if it has one."""

    VERSION: ClassVar[int] = 1

    format_version: int
    inputs: str
    tokenizer_fingerprint: str
    token_type: str
    validation: float | str | None
    parts: Annotated[list[Part], msgspec.Meta(min_length=1)]


def token_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def checksum(tokens: np.ndarray) -> int:
    """The sum of (token + 1) x base^position, modulo 2^64."""
    blocks = (tokens[at : at + len(_POWERS)] for at in range(0, len(tokens), len(_POWERS)))
    return joined_checksum(
        (len(block), int((block + np.uint64(1)) @ _POWERS[: len(block)])) for block in blocks
    )


def joined_checksum(pieces: Iterable[tuple[int, int]]) -> int:
    """The checksum of the whole, from each piece's length and checksum, wherever it was cut."""
    total = position = 0
    for length, value in pieces:
        total += value * pow(_BASE, position, _MODULUS)
        position += length
    return total % _MODULUS


def fingerprint(tokenizer: Tokenizer, pieces: list[tuple[int, int]]) -> str:
    """Names a tokenizer and a sequence of tokens, given as for `joined_checksum`."""
    length = sum(length for length, _ in pieces)
    content = f"{tokenizer.fingerprint} {length} {joined_checksum(pieces)}"
    return hashlib.sha256(content.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Store:
    """A complete prepared folder."""

    folder: UPath
    manifest: Manifest
    tokenizer: Tokenizer

    @classmethod
    def open(cls, folder: UPath) -> "Store":
        if not (folder / MANIFEST_FILE).exists():
            raise InputError(
                f"{folder} is not fully prepared. Run the same `quillax prepare` again, "
                "with every shard."
            )
        store = cls(folder, read_record(folder / MANIFEST_FILE, Manifest), load_tokenizer(folder))
        if damage := store._damage():
            raise InputError(f"{folder} is damaged: {damage}. Delete it and prepare it again.")
        return store

    def tokens(self, part: Part) -> ArrayFile:
        return self._file(f"{part.name}.tokens", np.dtype(self.manifest.token_type), part.tokens)

    def index(self, part: Part) -> ArrayFile:
        return self._file(f"{part.name}.index", INDEX_ROW, part.documents)

    def _file(self, name: str, dtype: np.dtype, length: int) -> ArrayFile:
        return ArrayFile(f"{self.folder}/{PARTS_FOLDER}/{name}", dtype, length)

    def _damage(self) -> str | None:
        if self.tokenizer.fingerprint != self.manifest.tokenizer_fingerprint:
            return "its vocabulary is not the one that made its tokens"
        if self.manifest.token_type != token_type(self.tokenizer.vocab_size):
            return "its token type does not suit its vocabulary"
        parts = self.folder / PARTS_FOLDER
        with reading(parts):
            listing = parts.fs.ls(parts.path, detail=True)
        sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in listing}
        for part in self.manifest.parts:
            for file in self.tokens(part), self.index(part):
                name = file.location.removeprefix(f"{self.folder}/{PARTS_FOLDER}/")
                if sizes.get(name) != file.length * file.dtype.itemsize:
                    return f"{name} is missing or has the wrong size"
        return None


class PartWriter(contextlib.ExitStack):
    """Writes one part. It exists only once `finish` has written its record."""

    def __init__(self, folder: UPath, name: str, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.part = Part(name)
        self._folder, self._tokenizer = folder / PARTS_FOLDER, tokenizer
        self._starts: list[np.ndarray] = [np.zeros(0, np.int64)]
        self._hashes: list[int] = []
        self._file: IO[bytes] = self.enter_context(atomic_writer(self._folder / f"{name}.tokens"))

    def write(
        self, texts: list[bytes], begins: list[bool], ids: np.ndarray, counts: np.ndarray
    ) -> None:
        """Add pieces of text, given whether each begins a document and their ids end to end."""
        for text, begin in zip(texts, begins, strict=True):
            self._hashes.append(zlib.crc32(text, 0 if begin else self._hashes.pop()))
        borders = (np.cumsum(counts) - counts)[np.array(begins, bool)]
        stored = ids.astype(token_type(self._tokenizer.vocab_size))
        tokens = np.insert(stored, borders, self._tokenizer.end_of_text)
        self._file.write(tokens.data)

        part = self.part
        self._starts.append(part.tokens + borders + np.arange(len(borders)))
        part.checksum = joined_checksum([(part.tokens, part.checksum), (0, checksum(tokens))])
        part.tokens += len(tokens)
        part.documents += len(borders)

    def finish(self, *, ends_unit: bool) -> Part:
        self.close()
        part, starts = self.part, np.concatenate(self._starts)
        index = np.empty(part.documents, INDEX_ROW)
        index["hash"], index["start"] = self._hashes, starts
        index["length"] = np.diff(starts, append=part.tokens)
        with atomic_writer(self._folder / f"{part.name}.index") as file:
            file.write(index[np.argsort(index["hash"], kind="stable")].tobytes())
        part.lowest_hash, part.ends_unit = min(self._hashes, default=part.lowest_hash), ends_unit
        write_record(self._folder / f"{part.name}.json", part)
        return part
