"""Conversations as packed rows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from quillax.config import DataConfig
from quillax.console import log
from quillax.data.conversations import examples, read_conversations
from quillax.data.packing import PackedRows, flagged, round_length
from quillax.data.sources import SourceFile
from quillax.data.tokenizer import Tokenizer
from quillax.errors import InputError

SHORTEST_ROW = 128
Record = list[np.ndarray]
"""A conversation's `flagged` examples, or a pair's two sides."""


class ChatReader:
    """Tokenizes conversations, and cuts them to `limit` inputs."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig, limit: int) -> None:
        self.tokenizer, self.config, self.limit, self._longest = tokenizer, config, limit, 0

    @property
    def row_length(self) -> int:
        """A round length that holds everything read so far."""
        return round_length(self._longest - 1, self.limit, SHORTEST_ROW)

    def read(self, name: str, files: Sequence[SourceFile]) -> list[Record]:
        chats, counts = [], Counter[str]()
        for place, messages in (c for file in files for c in read_conversations(file, self.config)):
            try:
                whole = list(examples(self.tokenizer, messages, self.limit + 1))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            cut = [(ids[: self.limit + 1], scored[: self.limit + 1]) for ids, scored in whole]
            if chat := [flagged(ids, scored) for ids, scored in cut if any(scored)]:
                chats.append(chat)
                counts["targets"] += sum(sum(scored) for _, scored in cut)
                counts["cut"] += cut != whole
                self._longest = max(self._longest, *map(len, chat))
            counts["silent" if not whole else "long"] += not chat
            for ids, _ in whole:
                if ids[-1] not in self.tokenizer.stop_ids:  # What ends a turn ends a reply.
                    self.tokenizer = self.tokenizer.also_stopping_at(ids[-1])
        losses = (
            f"{counts['cut']:,} cut to {self.limit:,} tokens, {counts['long']:,} dropped as too "
            f"long to reach a reply, {counts['silent']:,} dropped with no assistant turn"
        )
        if not chats:
            raise InputError(f"{name} has no assistant token to learn from: {losses}.")
        log.info(f"{name}: {len(chats):,} chats, {counts['targets']:,} scored tokens; {losses}")
        return chats

    def pack(self, chats: Sequence[Record], length: int) -> PackedRows:
        return PackedRows([example for chat in chats for example in chat], length)
