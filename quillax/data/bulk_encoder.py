"""Encoding much text at once."""

import numpy as np

from quillax.data.tokenizer import Tokenizer


class BulkEncoder:
    def __init__(self, tokenizer: Tokenizer, *, threads: bool) -> None:
        self.tokenizer, self.threads = tokenizer, threads

    def __call__(self, texts: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """All ids end to end, and how many each text has."""
        if self.tokenizer.is_bytes:
            return np.frombuffer(b"".join(texts), np.uint8), np.array(list(map(len, texts)))
        ids = [np.array(self.tokenizer.encode(text.decode()), np.uint32) for text in texts]
        return np.concatenate(ids), np.array(list(map(len, ids)))
