"""Tokens to text as they come: never part of a character, and never part of a stop text."""

import bisect
import codecs
from collections.abc import Sequence

from quillax.config import ModelConfig
from quillax.tokenizers.imported_tokenizer import ImportedTokenizer
from quillax.tokenizers.tokenizer import Tokenizer, to_utf8


class ChatPrompt(list[int]):
    """The ids of a conversation. The reply starts a new text, and does not continue theirs."""


def drops_first_space(prompt: Sequence[int], tokenizer: Tokenizer, model: ModelConfig) -> bool:
    """Whether to strip the space that SentencePiece puts before the first word of a text."""
    if not (isinstance(tokenizer, ImportedTokenizer) and tokenizer.drops_first_space):
        return False
    return isinstance(prompt, ChatPrompt) or model.has_source or not tokenizer.decode_bytes(prompt)


class TextStream:
    def __init__(self, stops: Sequence[str], drops_first_space: bool = False) -> None:
        self.is_stopped = False
        self._drops_space = drops_first_space
        self._stops = [to_utf8(stop) for stop in stops]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = b""  # Held back while it might begin a stop text.
        self._released_bytes = 0
        self._token_offsets: list[int] = []

    def add(self, token: bytes) -> None:
        if token and self._drops_space:
            token = token.removeprefix(b" ")
            self._drops_space = False
        old_size = len(self._pending)
        self._token_offsets.append(self._released_bytes + old_size)
        self._pending += token
        # The earlier bytes have been searched, so a match must end in this token.
        starts = [
            self._pending.find(stop, max(0, old_size + 1 - len(stop))) for stop in self._stops
        ]
        if matches := [start for start in starts if start >= 0]:
            self._pending = self._pending[: min(matches)]
            self.is_stopped = True

    def release(self, *, is_last: bool) -> tuple[str, int]:
        """The new text that is certain, and how many tokens in all begin in the text so far."""
        pending = self._pending
        size = len(pending)
        if self._stops and not is_last:
            size = min(_partial_stop_start(pending, stop) for stop in self._stops)
        self._pending = pending[size:]
        self._released_bytes += size
        if self._pending or self.is_stopped:
            tokens = bisect.bisect_left(self._token_offsets, self._released_bytes)
        else:
            tokens = len(self._token_offsets)
        return self._decoder.decode(pending[:size], is_last), tokens


def _partial_stop_start(text: bytes, stop: bytes) -> int:
    """The index of the longest suffix of `text` that is a prefix of `stop`."""
    starts = range(max(0, len(text) + 1 - len(stop)), len(text) + 1)
    return next(at for at in starts if stop.startswith(text[at:]))
