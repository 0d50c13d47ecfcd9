"""Prepared data on disk. docs/formats.md is the specification."""

import contextlib
import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Annotated, Any, ClassVar

import msgspec
import numpy as np
from upath import UPath

from quillax.common.files import reading
from quillax.common.records import atomic_writer, read_record, write_record
from quillax.data.reading.sources import source_file
from quillax.data.storage.array_file import (
    BLOCK_BYTES,
    HASH,
    ArrayFile,
    BlockHashes,
    count_blocks,
    hash_blocks,
)
from quillax.data.storage.holdout import Indexed
from quillax.data.storage.scanning import scanned
from quillax.data.storage.token_cache import Entry
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import Tokenizer
from quillax.tokenizers.vocabularies import load_tokenizer

MANIFEST_FILE = "manifest.json"
PARTS_FOLDER = "parts"
VALIDATION_FOLDER = "validation"

INDEX_ROW = np.dtype([("hash", "<u8"), ("start", "<u8"), ("length", "<u8")])

_CHECK_TOKENS = 2**22
_MODULUS = 2**64
_BASE = 0x9E3779B97F4A7C15
_POWERS = np.cumprod(np.r_[np.uint64(1), np.full(2**16 - 1, _BASE, np.uint64)])


class PartRecord(msgspec.Struct):
    """Whole documents, each after an end-of-text token."""

    name: str
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0
    checksum: int = 0
    lowest_hash: int = 2**32
    ends_unit: bool = False
    has_hashes: bool = False


class Manifest(msgspec.Struct):
    """Written last: a folder is complete if it has one."""

    VERSION: ClassVar[int] = 1

    format_version: int
    inputs: str
    tokenizer_fingerprint: str
    token_type: str
    validation: float | str | None
    parts: Annotated[list[PartRecord], msgspec.Meta(min_length=1)]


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
    listing: dict[str, dict[str, Any]]
    """What the file system says of each file of the parts."""
    entry: Entry | None = None
    """If it is in the cache."""

    @classmethod
    def open(cls, folder: UPath, entry: Entry | None = None) -> "Store":
        if not (folder / MANIFEST_FILE).exists():
            raise InputError(
                f"{folder} is not fully prepared. Run the same `quillax prepare` again, "
                "with every shard."
            )
        manifest, parts = read_record(folder / MANIFEST_FILE, Manifest), folder / PARTS_FOLDER
        with reading(parts):
            found = parts.fs.ls(parts.path, detail=True)
        listing = {info["name"].rpartition("/")[2]: info for info in found}
        store = cls(folder, manifest, load_tokenizer(folder), listing, entry)
        if damage := store._damage():
            raise store._damaged(damage)
        return store

    def files(self, *, verify: bool = True) -> list[Indexed]:
        """Each part's tokens and index. Without `verify`, parts with no hashes are not scanned."""
        arrays = {part.name: self._arrays(part) for part in self.manifest.parts}
        if verify and (old := [part for part in self.manifest.parts if not part.has_hashes]):
            unhashed = [file for part in old for file in arrays[part.name]]
            versions = [source_file(file.location, self._info(file), None) for file in unhashed]
            checked_against = str([part.checksum for part in old])
            hashed, _ = scanned(
                unhashed, versions, self._remedy, lambda: self._check(old), checked_against
            )
            for number, part in enumerate(old):
                arrays[part.name] = hashed[2 * number], hashed[2 * number + 1]
        return [Indexed(*arrays[part.name], part.lowest_hash) for part in self.manifest.parts]

    @property
    def _remedy(self) -> str:
        if self.entry:
            return "Run the command again, and the text is tokenized afresh."
        return f"Restore {self.folder} from a copy, or delete it and prepare it again."

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self.folder} is damaged: {cause}. {self._remedy}")

    def _arrays(self, part: PartRecord) -> tuple[ArrayFile, ArrayFile]:
        stem = f"{self.folder}/{PARTS_FOLDER}/{part.name}"
        tokens = ArrayFile(f"{stem}.tokens", np.dtype(self.manifest.token_type), part.tokens)
        index = ArrayFile(f"{stem}.index", INDEX_ROW, part.documents)
        if not part.has_hashes:
            return tokens, index
        blocks = count_blocks(tokens.size)
        table = ArrayFile(f"{stem}.hashes", HASH, blocks + count_blocks(index.size))
        hashes = BlockHashes(table, 0, part.checksum, self._remedy, self.entry)
        return tokens._replace(hashes=hashes), index._replace(hashes=hashes._replace(first=blocks))

    def _info(self, file: ArrayFile) -> dict[str, Any]:
        return self.listing.get(self._name(file), {})

    def _name(self, file: ArrayFile) -> str:
        return file.location.removeprefix(f"{self.folder}/{PARTS_FOLDER}/")

    def _damage(self) -> str | None:
        if self.tokenizer.fingerprint != self.manifest.tokenizer_fingerprint:
            return "its vocabulary is not the one that made its tokens"
        if self.manifest.token_type != token_type(self.tokenizer.vocab_size):
            return "its token type does not suit its vocabulary"
        for part in self.manifest.parts:
            tokens, index = self._arrays(part)
            for file in [tokens, index, *([tokens.hashes.table] if tokens.hashes else [])]:
                if self._info(file).get("size") != file.size:
                    return f"{self._name(file)} is missing or has the wrong size"
        return None

    def _check(self, parts: list[PartRecord]) -> None:
        """Read these parts whole, and hold them to the manifest."""
        for part in parts:
            tokens, index = self._arrays(part)
            blocks = (tokens.read(at, _CHECK_TOKENS) for at in range(0, part.tokens, _CHECK_TOKENS))
            if joined_checksum((len(each), checksum(each)) for each in blocks) != part.checksum:
                raise self._damaged(f"{self._name(tokens)} does not have its checksum")
            rows = np.sort(index.read(0, part.documents), order="start")
            ends = np.r_[np.uint64(0), rows["start"] + rows["length"]]
            next_starts = np.r_[rows["start"], np.uint64(part.tokens)]
            if 0 in rows["length"] or not np.array_equal(ends, next_starts):
                raise self._damaged(f"{self._name(index)} does not cover its tokens")


class PartWriter(contextlib.ExitStack):
    """Writes one part. It exists only once `finish` has written its record."""

    def __init__(self, folder: UPath, name: str, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.part = PartRecord(name)
        self._folder, self._tokenizer = folder / PARTS_FOLDER, tokenizer
        self._starts: list[np.ndarray] = [np.zeros(0, np.int64)]
        self._hashes: list[int] = []
        self._block_hashes: list[np.ndarray] = []
        self._last_block = b""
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
        unhashed = memoryview(self._last_block + tokens.tobytes())
        whole = len(unhashed) - len(unhashed) % BLOCK_BYTES
        self._block_hashes.append(hash_blocks(unhashed[:whole]))
        self._last_block = bytes(unhashed[whole:])

        part = self.part
        self._starts.append(part.tokens + borders + np.arange(len(borders)))
        part.checksum = joined_checksum([(part.tokens, part.checksum), (0, checksum(tokens))])
        part.tokens += len(tokens)
        part.documents += len(borders)

    def finish(self, *, ends_unit: bool) -> PartRecord:
        self.close()
        part, starts = self.part, np.concatenate(self._starts)
        index = np.empty(part.documents, INDEX_ROW)
        index["hash"], index["start"] = self._hashes, starts
        index["length"] = np.diff(starts, append=part.tokens)
        rows = index[np.argsort(index["hash"], kind="stable")].tobytes()
        with atomic_writer(self._folder / f"{part.name}.index") as file:
            file.write(rows)
        # The checksum ties the hashes to the manifest, so another part's files cannot pass.
        hashes = [*self._block_hashes, hash_blocks(self._last_block), hash_blocks(rows)]
        with atomic_writer(self._folder / f"{part.name}.hashes") as file:
            file.write((np.concatenate(hashes) ^ np.uint64(part.checksum)).astype(HASH).data)
        part.has_hashes = True
        part.lowest_hash, part.ends_unit = min(self._hashes, default=part.lowest_hash), ends_unit
        write_record(self._folder / f"{part.name}.json", part)
        return part
