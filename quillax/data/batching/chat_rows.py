"""Conversations as packed rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from quillax.chat.chat_template import REASONING_KEYS, Template, has_default, with_defaults
from quillax.chat.layouts import Chat
from quillax.chat.replies import DATE, Example, examples, rendered_example
from quillax.common.cells import UnreadFields
from quillax.common.console import log
from quillax.config import DataConfig
from quillax.data.batching.packing import PackedRows, flagged, round_length
from quillax.data.reading.conversations import read_conversations
from quillax.data.reading.formats import SourceFile
from quillax.errors import InputError
from quillax.tokenizers.markers import HOW_TO_PARSE, is_rendered_prompt
from quillax.tokenizers.tokenizer import Tokenizer

SHORTEST_ROW = 128
Record = list[np.ndarray]
"""A conversation's `flagged` examples, or a pair's two sides."""

_LEFT_OUT = "replies that their records leave out of the loss"
_UNPROMPTED = "replies left out because they open a chat"
_BLANK = "blank answers left out"
_EMPTY = "empty messages"
_NOTES = (_LEFT_OUT, _BLANK, _UNPROMPTED, _EMPTY)
_READ_BY_US = {"role", "content", "weight", *REASONING_KEYS}


class ChatReader:
    """Tokenizes conversations, and cuts them to `limit` inputs."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig, limit: int) -> None:
        self.tokenizer, self.config, self.limit = tokenizer, config, limit
        self._longest = 0
        self._counts = Counter[str]()
        self._unread = UnreadFields()
        self._tried_fields = set[str]()
        self._common_variables: dict[str, Any] | None = None

    @property
    def trained_tokenizer(self) -> Tokenizer:
        """For the model that learns these chats, so that by default it is prompted as they are."""
        if not self._common_variables:
            return self.tokenizer
        return with_defaults(self.tokenizer, self._common_variables)

    @property
    def row_length(self) -> int:
        """A round length that holds everything read so far."""
        return round_length(self._longest - 1, self.limit, SHORTEST_ROW)

    def read(self, name: str, files: Sequence[SourceFile]) -> list[Record]:
        chats, counts = [], self._counts
        counts.clear()
        for whole in (each for file in files for each in self.tokenized(file)):
            cut = [(ids[: self.limit + 1], scored[: self.limit + 1]) for ids, scored in whole]
            if chat := [flagged(ids, scored) for ids, scored in cut if any(scored)]:
                chats.append(chat)
                counts["targets"] += sum(sum(scored) for _, scored in cut)
                if cut != whole:
                    counts["cut"] += 1
                self._longest = max(self._longest, *map(len, chat))
            else:
                counts["too long" if whole else "no reply"] += 1
            for ids, _ in whole:
                if ids[-1] not in self.tokenizer.stop_ids:  # What ends a turn ends a reply.
                    self.tokenizer = self.tokenizer.also_stopping_at(ids[-1])
        dropped = (
            f"{counts['cut']:,} cut to {self.limit:,} tokens, "
            f"{counts['too long']:,} dropped as too long to reach a reply, "
            f"{counts['no reply']:,} dropped with no assistant turn to score"
        )
        dropped += "".join(f"; {note}: {counts[note]:,}" for note in _NOTES if counts[note])
        if not chats:
            raise InputError(f"{name} has no assistant token to learn from: {dropped}.")
        log.info(f"{name}: {len(chats):,} chats, {counts['targets']:,} scored tokens; {dropped}")
        self._unread.report(name)
        return chats

    def tokenized(self, file: SourceFile) -> Iterator[list[Example]]:
        """Each chat's examples, before they are cut."""
        for place, chat in read_conversations(file, self.config):
            try:
                found = self._examples_of(chat)
                if found:
                    self._unread.add([*chat.unread, *self._ignored_by_template(chat)])
                    self._keep_common_variables(chat.variables)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            self._count_unusual_messages(chat)
            yield found

    def _examples_of(self, chat: Chat) -> list[Example]:
        prompt, reply, choice = chat.messages[0], chat.messages[-1], self.config.special_tokens
        is_rendered = chat.is_completion and is_rendered_prompt(prompt["content"], self.tokenizer)
        if not is_rendered or choice == "text" or reply.get("weight") == 0:
            return list(examples(self.tokenizer, chat.messages, self.limit, chat.variables))
        if choice is None:
            raise InputError(
                "the prompt already spells chat markers, which would be learnt as ordinary text. "
                f"{HOW_TO_PARSE}, or --data.special-tokens text to keep them as text."
            )
        return [rendered_example(self.tokenizer, prompt["content"], reply["content"])]

    def _keep_common_variables(self, variables: dict[str, Any]) -> None:
        common = variables if self._common_variables is None else self._common_variables
        self._common_variables = {
            key: value for key, value in common.items() if variables.get(key) == value
        }

    def _count_unusual_messages(self, chat: Chat) -> None:
        for number, message in enumerate(chat.messages):
            is_reply, is_empty = message["role"] == "assistant", not message["content"].strip()
            if is_reply and message.get("weight") == 0:
                self._counts[_BLANK if is_empty else _LEFT_OUT] += 1
            elif is_reply and number == 0:
                self._counts[_UNPROMPTED] += 1
            elif is_empty:
                self._counts[_EMPTY] += 1

    def _ignored_by_template(self, chat: Chat) -> Iterator[str]:
        """The messages' fields and the variables without which the text is the same.

        Each is tried on the first chat that has it.
        """
        fields = {key for message in chat.messages for key in message} - _READ_BY_US
        for key in sorted((fields | chat.variables.keys()) - self._tried_fields):
            self._tried_fields.add(key)
            messages = [_without(message, key) for message in chat.messages]
            bare = Chat(messages, _without(chat.variables, key), [])
            if self._texts(chat) == self._texts(bare) and not has_default(self.tokenizer, key):
                yield key

    def _texts(self, chat: Chat) -> list[str]:
        template = Template(self.tokenizer, DATE, chat.variables)
        return template.render((chat.messages, False), (chat.messages[:-1], True))

    def pack(self, chats: Sequence[Record], length: int) -> PackedRows:
        return PackedRows([example for chat in chats for example in chat], length)


def _without(fields: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}
