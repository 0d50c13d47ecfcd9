"""Tokens to text as they come: never part of a character, and never part of a stop."""

import bisect
import codecs
from collections.abc import Sequence

from quillax.config import ModelConfig
from quillax.tokenizers.imported_tokenizer import ImportedTokenizer
from quillax.tokenizers.tokenizer import Tokenizer, to_utf8


class ChatPrompt(list[int]):
    """The ids of a conversation. What follows them is a text of its own, and no continuation."""


def drops_first_space(prompt: Sequence[int], tokenizer: Tokenizer, model: ModelConfig) -> bool:
    """Whether the output begins a text, whose first space is then only SentencePiece's mark."""
    if not (isinstance(tokenizer, ImportedTokenizer) and tokenizer.drops_first_space):
        return False
    return isinstance(prompt, ChatPrompt) or model.has_source or not tokenizer.decode_bytes(prompt)


class TextStream:
    def __init__(self, stops: Sequence[str], drops_first_space: bool = False) -> None:
        self.is_stopped, self._drops_space = False, drops_first_space
        self._stops = [to_utf8(stop) for stop in stops]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._released = b"", 0
        self._starts: list[int] = []

    def add(self, token: bytes) -> None:
        if token and self._drops_space:
            token, self._drops_space = token.removeprefix(b" "), False
        self._starts.append(self._released + len(self._held))
        old, self._held = len(self._held), self._held + token
        found = (self._held.find(stop, max(0, old + 1 - len(stop))) for stop in self._stops)
        if (first := min((at for at in found if at >= 0), default=None)) is not None:
            self._held, self.is_stopped = self._held[:first], True

    def release(self, *, is_last: bool) -> tuple[str, int]:
        """The new text that is certain, and how many tokens in all begin in the text so far."""
        held = self._held
        size = (
            len(held)
            if is_last
            else min((_match_start(held, stop) for stop in self._stops), default=len(held))
        )
        self._held, self._released = held[size:], self._released + size
        is_whole = not (self._held or self.is_stopped)
        tokens = len(self._starts) if is_whole else bisect.bisect_left(self._starts, self._released)
        return self._decoder.decode(held[:size], is_last), tokens


def _match_start(text: bytes, stop: bytes) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    starts = range(max(0, len(text) + 1 - len(stop)), len(text) + 1)
    return next(at for at in starts if stop.startswith(text[at:]))
