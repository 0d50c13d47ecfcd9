"""Encoding much text at once. The ids are tiktoken's; gigatoken gets them several times faster."""

import base64
import functools
import sys
import tempfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from quillax.common.console import log
from quillax.tokenizers.imported_tokenizer import ImportedTokenizer
from quillax.tokenizers.tokenizer import (
    MAX_BLANK_RUN,
    SINGLE_BYTES,
    Tokenizer,
    split_blank_runs,
)

# gigatoken remembers every word that it sees, so it is replaced after this much text.
BYTES_BEFORE_RENEWAL = 2**24

# gigatoken takes a split pattern by name. These are the CRC-32s of Llama 3's and of tiktoken's.
_SCHEMES = {0xEB25647B: "olmo3", 0x8E7B5326: "gpt2", 0xA9203A72: "gpt4", 0xE23E3236: "o200k"}
_ASCII = bytes(range(128))
_NEIGHBOURS = "aA1. "


class BulkEncoder:
    def __init__(self, tokenizer: Tokenizer, *, threads: bool) -> None:
        self.tokenizer, self.threads = tokenizer, threads
        self._fast: Any = None
        self._bytes_encoded = BYTES_BEFORE_RENEWAL

    def __call__(
        self, texts: list[bytes], begins: Sequence[bool] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """All ids end to end, and how many each text has.

        `begins` says whether each text begins a document. By default they all do.
        """
        if isinstance(self.tokenizer, ImportedTokenizer):
            return _joined(self.tokenizer.encode_many(texts, begins or [True] * len(texts)))
        if self.tokenizer.is_bytes:
            return np.frombuffer(b"".join(texts), np.uint8), np.array(list(map(len, texts)))
        if self._bytes_encoded >= BYTES_BEFORE_RENEWAL:
            self._fast = None  # Frees the old one's memory first.
            self._bytes_encoded = 0
            self._fast = _gigatoken(self.tokenizer)
        if self._fast is None:
            return _joined([self._by_tiktoken(text) for text in texts])
        self._bytes_encoded += sum(map(len, texts))
        rows = self._fast.encode_batch(texts, parallel=self.threads).layout
        ids, edges = np.asarray(rows.content.data), np.asarray(rows.offsets, np.int64)
        if not (disputed := self._disputed_texts(texts)):
            return ids, np.diff(edges)
        pieces = np.split(ids, edges[1:-1])
        for number in disputed:
            pieces[number] = self._by_tiktoken(texts[number])
        return _joined(pieces)

    def _by_tiktoken(self, text: bytes) -> np.ndarray:
        return np.array(self.tokenizer.encode(text.decode()), np.uint32)

    def _disputed_texts(self, texts: list[bytes]) -> list[int]:
        """The texts on which the two encoders might differ."""
        disagreements = _disagreements(self.tokenizer.pattern)
        any_disputed = disagreements.occur_in(b"".join(texts))
        return [
            number
            for number, text in enumerate(texts)
            if (any_disputed and disagreements.occur_in(text))
            or (len(text) > MAX_BLANK_RUN and len([*split_blank_runs(text.decode())]) > 1)
        ]


class _Disagreements:
    """The characters that the two encoders class differently.

    They follow different editions of Unicode, so a new letter can be punctuation to one of them.
    Each character is tried once, in a vocabulary where it merges with any neighbour in its word.
    """

    def __init__(self, pattern: str) -> None:
        pairs = [(c.encode(), byte) for c in _NEIGHBOURS for byte in SINGLE_BYTES[128:]]
        merges = [a + b for a, b in pairs] + [b + a for a, b in pairs]
        self._slow = Tokenizer("probe", pattern, SINGLE_BYTES + merges, {})
        self._fast = _gigatoken(self._slow)
        self._tried, self._disputed = np.zeros((2, sys.maxunicode + 1), bool)

    def occur_in(self, text: bytes) -> bool:
        codes = np.frombuffer(text.translate(None, _ASCII).decode().encode("utf-32-le"), "<u4")
        for code in np.unique(codes[~self._tried[codes]]).tolist():
            probe = "\n".join(f"{c}{chr(code)}{c}" for c in _NEIGHBOURS)
            self._disputed[code] = self._fast.encode(probe).tolist() != self._slow.encode(probe)
            self._tried[code] = True
        return bool(self._disputed[codes].any())


_disagreements = functools.cache(_Disagreements)


def _gigatoken(tokenizer: Tokenizer) -> Any:
    """The fast encoder, or None if it cannot run this vocabulary."""
    from gigatoken.gigatoken_rs import BPETokenizer

    if scheme := _SCHEMES.get(zlib.crc32(tokenizer.pattern.encode())):
        ranks = ((token, rank) for rank, token in enumerate(tokenizer.tokens) if token)
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(b"%b %d\n" % (base64.b64encode(token), rank) for token, rank in ranks)
            file.flush()
            try:
                return BPETokenizer.from_tiktoken(file.name, scheme)
            except BaseException as error:
                # It refuses gaps in the ids, and panics at a token that no merge makes.
                if type(error).__name__ not in ("RuntimeError", "PanicException"):
                    raise
    log.info(f"Encoding with tiktoken: the faster encoder cannot run {tokenizer.name}.")
    return None


def _joined(pieces: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(pieces), np.array(list(map(len, pieces)))
