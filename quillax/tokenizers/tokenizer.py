"""Byte-level BPE vocabularies. tiktoken defines their ids."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import msgspec
import numpy as np
import tiktoken

from quillax.common.files import PathLike, as_path
from quillax.common.records import write_record

FORMAT_VERSION = 1
VOCABULARY_FILE = "vocabulary.json"
END_OF_TEXT, MASK = "<|endoftext|>", "[MASK]"
END_OF_TURN = "<|im_end|>"
RESERVED = (END_OF_TEXT, "<|im_start|>", END_OF_TURN)

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# tiktoken's regex engine overflows its stack on about a million whitespace characters in a row.
MAX_BLANK_RUN = 100_000
_BLANK_RUN = re.compile(r"\s+")


class Usage(msgspec.Struct, frozen=True):
    """How a model uses its vocabulary. None of this changes the ids of a text."""

    stop_ids: tuple[int, ...] = ()
    """Those that end a completion, if not end-of-text alone."""
    chat_template: str | None = None
    names: dict[str, str] = {}
    """transformers' special tokens map, such as {"bos_token": "<s>"}, which templates use."""
    start_ids: tuple[int, ...] = ()
    """Those that go before a prompt."""


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Text to ids and back. Text that spells a special token stays text."""

    name: str
    pattern: str = field(repr=False)
    tokens: list[bytes] = field(repr=False)
    """Each id's bytes. A special or unused id has none."""
    special: dict[str, int] = field(repr=False)
    usage: Usage = field(default_factory=Usage, repr=False)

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

    @property
    def mask_id(self) -> int:
        """What an encoder reads in place of a hidden token. No text has this id."""
        return self.vocab_size

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.usage.stop_ids or (self.end_of_text,)

    @property
    def can_be_generated(self) -> np.ndarray:
        """Whether each id may be generated. Our markers are untrained unless they end a turn."""
        return (self.byte_lengths > 0) | np.isin(np.arange(self.vocab_size), self.stop_ids)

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

    def used_with(self, **changes: Any) -> Self:
        return replace(self, usage=msgspec.structs.replace(self.usage, **changes))

    def also_stopping_at(self, token: int) -> Self:
        return self.used_with(stop_ids=tuple(dict.fromkeys((*self.stop_ids, token))))

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """The text's ids, with no special token added. It `continues` if text came before it."""
        if self.is_bytes:
            return list(to_utf8(text))
        pieces = split_blank_runs(text)
        return [token for piece in pieces for token in self._encoding.encode_ordinary(piece)]

    def encode_with_special(self, text: str, *, continues: bool = False) -> list[int]:
        """As `encode`, but special tokens in the text are parsed. Not for users' text."""
        ids: list[int] = []
        for number, piece in enumerate(self.special_pattern.split(text)):
            ids += [self.special[piece]] if number % 2 else self.encode(piece)
        return ids

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Matches any special token, as one group."""
        longest_first = sorted(self.special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids. Special tokens have none, and broken characters become U+FFFD."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(self.tokens[token] for token in ids if 0 <= token < len(self.tokens))

    def spelling(self, ids: Iterable[int]) -> str:
        """The text of these ids, with special tokens named and broken characters as escapes."""
        names = {self.mask_id: MASK} | self.special_names
        content = b"".join(self.decode_bytes([id]) or names.get(id, "").encode() for id in ids)
        return content.decode(errors="backslashreplace")

    @functools.cached_property
    def special_names(self) -> dict[int, str]:
        return {number: name for name, number in self.special.items()}

    def save(self, path: PathLike) -> None:
        write_record(as_path(path), {"format_version": FORMAT_VERSION, **self._fields()})

    def _fields(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @functools.cached_property
    def _encoding(self) -> tiktoken.Encoding:
        ranks = {token: rank for rank, token in enumerate(self.tokens) if token}
        return tiktoken.Encoding(
            self.name, pat_str=self.pattern, mergeable_ranks=ranks, special_tokens={}
        )

    def __getstate__(self) -> dict[str, Any]:
        return self._fields()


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
