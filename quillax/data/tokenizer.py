"""Byte-level BPE vocabularies. tiktoken defines their ids."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec
import numpy as np
import tiktoken

from quillax.errors import InputError, suggest
from quillax.files import PathLike, as_path, read_record, write_record

VOCABULARY_FILE = "vocabulary.json"
END_OF_TEXT = "<|endoftext|>"
RESERVED = (END_OF_TEXT, "<|im_start|>", "<|im_end|>")

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Sizes are listed so that a run can be planned without a download.
STOCK_SIZES = {
    "gpt2": 50_257,
    "r50k_base": 50_257,
    "p50k_base": 50_281,
    "cl100k_base": 100_277,
    "o200k_base": 200_019,
}

# tiktoken's regex engine overflows its stack on about a million blanks in a row.
MAX_BLANK_RUN = 100_000
_BLANK_RUN = re.compile(r"\s+")


class _Vocabulary(msgspec.Struct):
    VERSION: ClassVar[int] = 1

    format_version: int
    name: str
    pattern: str
    special: dict[str, int]
    tokens: list[bytes]


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Text to ids and back. Text that spells a special token stays text."""

    name: str
    pattern: str = field(repr=False)
    tokens: list[bytes] = field(repr=False)
    """Each id's bytes. A special or unused id has none."""
    special: dict[str, int] = field(repr=False)

    @classmethod
    def from_tokens(cls, name: str, tokens: list[bytes]) -> "Tokenizer":
        """A vocabulary of our own: these tokens in merge order, then the reserved markers."""
        special = {marker: len(tokens) + index for index, marker in enumerate(RESERVED)}
        return cls(name, LLAMA3_PATTERN, tokens + [b""] * len(RESERVED), special)

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    @property
    def end_of_text(self) -> int:
        return self.special[END_OF_TEXT]

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        return np.array([len(token) for token in self.tokens])

    @functools.cached_property
    def is_bytes(self) -> bool:
        return self.tokens[:256] == SINGLE_BYTES and not any(self.tokens[256:])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give equal ids, whatever they are called."""
        content = msgspec.json.encode([self.pattern, self.special, self.tokens], order="sorted")
        return hashlib.sha256(content).hexdigest()[:16]

    def __str__(self) -> str:
        return f"{self.name} ({self.vocab_size:,} tokens, fingerprint {self.fingerprint})"

    def encode(self, text: str) -> list[int]:
        """The text's ids, with no special token added."""
        if self.is_bytes:
            return list(to_utf8(text))
        pieces = split_blank_runs(text)
        return [token for piece in pieces for token in self._encoding.encode_ordinary(piece)]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids. Special tokens have none, and broken characters become U+FFFD."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(self.tokens[token] for token in ids if 0 <= token < len(self.tokens))

    def save(self, path: PathLike) -> None:
        record = _Vocabulary(
            _Vocabulary.VERSION, self.name, self.pattern, self.special, self.tokens
        )
        write_record(as_path(path), record)

    @functools.cached_property
    def _encoding(self) -> tiktoken.Encoding:
        ranks = {token: rank for rank, token in enumerate(self.tokens) if token}
        return tiktoken.Encoding(
            self.name, pat_str=self.pattern, mergeable_ranks=ranks, special_tokens={}
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Tokenizer, (self.name, self.pattern, self.tokens, self.special)


SINGLE_BYTES = [bytes([value]) for value in range(256)]


def to_utf8(text: str) -> bytes:
    """UTF-8, with half of a surrogate pair as U+FFFD, which is how tiktoken reads one."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def split_blank_runs(text: str) -> Iterator[str]:
    """The text, cut after every `MAX_BLANK_RUN` blanks in a row."""
    start = 0
    # A run that long covers a whole stretch between two probes, so most text is never searched.
    stride = MAX_BLANK_RUN // 2
    if any(text[at : at + stride].isspace() for at in range(0, len(text) - stride, stride)):
        for run in _BLANK_RUN.finditer(text):
            for cut in range(run.start() + MAX_BLANK_RUN, run.end(), MAX_BLANK_RUN):
                yield text[start:cut]
                start = cut
    yield text[start:]


def load_tokenizer(source: PathLike) -> Tokenizer:
    """`bytes`, a tiktoken name, a saved tokenizer, or a run or prepared folder."""
    if source == "bytes":
        return Tokenizer.from_tokens("bytes", SINGLE_BYTES)
    if source in STOCK_SIZES:
        return _stock(str(source))
    path = as_path(source)
    if not path.exists():
        advice = suggest(str(source), ["bytes", *STOCK_SIZES])
        raise InputError(f"The tokenizer {source} is neither a known name nor a path. {advice}")
    saved = read_record(path / VOCABULARY_FILE if path.is_dir() else path, _Vocabulary)
    end_of_text = saved.special.get(END_OF_TEXT, -1)
    if not (0 <= end_of_text < len(saved.tokens) and set(SINGLE_BYTES) <= set(saved.tokens)):
        raise InputError(f"{path} is damaged: it lacks the end-of-text token or a single byte.")
    return Tokenizer(saved.name, saved.pattern, saved.tokens, saved.special)


def _stock(name: str) -> Tokenizer:
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

    try:
        stock = ENCODING_CONSTRUCTORS[name]()
    except OSError as error:
        raise InputError(
            f"Could not download the {name} vocabulary ({type(error).__name__}). On a machine with "
            f"a network, run quillax.load_tokenizer({name!r}).save('{name}.json'); then pass that "
            "local file as --data.tokenizer."
        ) from None
    tokens = [b""] * STOCK_SIZES[name]
    for token, rank in stock["mergeable_ranks"].items():
        tokens[rank] = token
    return Tokenizer(name, stock["pat_str"], tokens, stock["special_tokens"])
