"""Conversations in OpenAI's, ShareGPT's and Alpaca's layouts, and which of their tokens count."""

import datetime
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from quillax.batch import shared_length
from quillax.config import DataConfig
from quillax.data.chat_template import Message, chat_ids, checked
from quillax.data.documents import read_rows
from quillax.data.sources import SourceFile, find
from quillax.data.tokenizer import Tokenizer
from quillax.errors import InputError
from quillax.files import shown
from quillax.text import described

_LISTS = ("messages", "conversations", "conversation")
_PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
_SPEAKERS = {"human": "user", "gpt": "assistant"}
# For templates that write one. With today's, a run could not resume tomorrow.
_DATE = datetime.date(2025, 1, 1)


class Example(NamedTuple):
    ids: list[int]
    scored: list[bool]


def holds_chats(paths: Sequence[str], config: DataConfig) -> bool:
    """Judged by the first record. Naming a text key asks for plain text."""
    files = find(paths, quietly=True).documents
    records = (file for file in files if file.kind in ("json", "parquet"))
    for _, record in (row for file in records for row in read_rows(file, config)):
        return config.text_key == DataConfig.text_key and _messages(record) is not None
    return False


def read_conversations(file: SourceFile, config: DataConfig) -> Iterator[tuple[str, list[Any]]]:
    """Each conversation's place for messages, and its turns."""
    if file.kind not in ("json", "parquet"):
        raise InputError(
            f"{shown(file.location)} is plain text, but other data is chats. Train on one kind, "
            "and use a glob to leave the other out."
        )
    for place, record in read_rows(file, config):
        if (messages := _messages(record)) is None:
            raise InputError(
                f"{place}: expected messages, conversations, or instruction and output, but found "
                f"{described(record)}."
            )
        try:
            yield place, checked(messages)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None


def _messages(record: Any) -> Any:
    """A record's turns in OpenAI's layout, or None if it is no conversation."""
    if not isinstance(record, dict):
        return None
    system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    for key in _LISTS:
        if isinstance(record.get(key), list):
            return system + [_turn(turn) for turn in record[key]]
    for question, answer in _PAIRS:
        if question in record and answer in record:
            asked, given = record[question], record.get("input") or record.get("context")
            if isinstance(asked, list) and isinstance(record[answer], list):
                return system + asked + record[answer]
            if given and isinstance(asked, str):
                asked = f"{asked}\n\n{given}"
            turns = [("user", asked), ("assistant", record[answer])]
            return system + [{"role": role, "content": text} for role, text in turns]
    return None


def _turn(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    who, content = ("from", "value") if "from" in turn else ("role", "content")
    role = turn[who].strip().lower() if isinstance(turn.get(who), str) else None
    return {**turn, "role": _SPEAKERS.get(role or "", role), "content": turn.get(content)}


def examples(tokenizer: Tokenizer, messages: Sequence[Message], longest: int) -> Iterator[Example]:
    """The conversation with the assistant's turns scored, each through its end-of-turn token.

    Every turn follows exactly the prompt that generation would build for it. That makes one
    example, unless the template rewrites earlier turns. Turns after `longest` tokens are left out.
    """
    special, current = set(tokenizer.special.values()), Example([], [])
    for number, message in enumerate(messages):
        if message["role"] != "assistant" or not number or message.get("weight") == 0:
            continue
        prompt = chat_ids(tokenizer, messages[:number], date=_DATE)
        ids = chat_ids(tokenizer, messages[: number + 1], reply=False, date=_DATE)
        start = max(1, shared_length(prompt, ids))
        end = next((at for at in range(start, len(ids)) if ids[at] in special), None)
        ids = [*ids, tokenizer.stop_ids[0]] if end is None else ids[: end + 1]
        if shared_length(current.ids, ids[:start]) < len(current.ids):
            yield current
            current = Example([], [])
        unscored = [False] * (start - len(current.ids))
        current = Example(ids, current.scored + unscored + [True] * (len(ids) - start))
        if len(ids) > longest:
            break
    if current.ids:
        yield current
