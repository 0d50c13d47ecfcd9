"""Chats as the first release read them (`sources.RULES`).

It serves only to resume the runs of that release on the same tokens.
It ignores most fields, and is wrong for templates that rewrite a finished turn.
"""

from collections.abc import Iterator
from typing import Any

from quillax.batch import common_prefix_length
from quillax.chat.chat_template import ROLES, Message, Template
from quillax.chat.layouts import chat_of
from quillax.chat.replies import DATE, Example, examples
from quillax.common.console import log
from quillax.data.batching.chat_rows import ChatReader
from quillax.data.reading.documents import read_rows
from quillax.data.reading.formats import SourceFile
from quillax.errors import InputError

_LISTS = ("messages", "conversations", "conversation")
_PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
_ROLES = ROLES | {"human": "user", "gpt": "assistant"}


class Version1ChatReader(ChatReader):
    _has_warned = False

    def tokenized(self, file: SourceFile) -> Iterator[list[Example]]:
        for place, record in read_rows(file, self.config):
            try:
                turns = _turns(record)
                messages = [_message(turn) for turn in turns]
            except AttributeError, LookupError, TypeError:
                raise InputError(f"{place} is not a chat.") from None
            found = list(self._examples(messages, [turn.get("weight") != 0 for turn in turns]))
            if not self._has_warned and found != self._as_now(record):
                self._has_warned = True
                log.warning(
                    f"{place}: this run keeps the tokens that an earlier Quillax gave this chat, "
                    "and a new run would read it differently. See `quillax inspect batch`."
                )
            yield found

    def _as_now(self, record: Any) -> list[Example] | None:
        try:
            chat = chat_of(record)
            return list(examples(self.tokenizer, chat.messages, self.limit + 1, chat.variables))
        except InputError:
            return None

    def _examples(self, messages: list[Message], wanted: list[bool]) -> Iterator[Example]:
        template, current = Template(self.tokenizer, DATE), Example([], [])
        del template.variables["tools"], template.variables["documents"]
        special = set(self.tokenizer.special.values())
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or not number or not wanted[number]:
                continue
            texts = template.render((messages[:number], True), (messages[: number + 1], False))
            prompt, ids = map(template.encode, texts)
            start = max(1, common_prefix_length(prompt, ids))
            end = next((at for at in range(start, len(ids)) if ids[at] in special), None)
            ids = [*ids, self.tokenizer.stop_ids[0]] if end is None else ids[: end + 1]
            if common_prefix_length(current.ids, ids[:start]) < len(current.ids):
                yield current
                current = Example([], [])
            unscored = [False] * (start - len(current.ids))
            current = Example(ids, current.scored + unscored + [True] * (len(ids) - start))
            if len(ids) > self.limit + 1:
                break
        if current.ids:
            yield current


def is_version_1_chat(record: Any) -> bool:
    return isinstance(record, dict) and (
        any(isinstance(record.get(key), list) for key in _LISTS)
        or any(question in record and answer in record for question, answer in _PAIRS)
    )


def _turns(record: dict[str, Any]) -> list[dict[str, Any]]:
    system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    for key in _LISTS:
        if isinstance(record.get(key), list):
            return system + record[key]
    pairs = [(record[a], record[b]) for a, b in _PAIRS if a in record and b in record]
    asked, answer = pairs[0]
    if isinstance(asked, list):
        return system + asked + answer
    if given := record.get("input") or record.get("context"):
        asked = f"{asked}\n\n{given}"
    return [*system, {"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def _message(turn: dict[str, Any]) -> Message:
    who, key = ("from", "value") if "from" in turn else ("role", "content")
    content = turn[key]
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    return {"role": _ROLES[turn[who].strip().lower()], "content": content}
