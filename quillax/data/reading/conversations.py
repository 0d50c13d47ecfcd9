"""Files of chats."""

import csv
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from quillax.chat.layouts import Chat, are_chat_columns, chat_of, is_chat
from quillax.common.cells import is_blank
from quillax.common.files import shown
from quillax.config import DataConfig
from quillax.data.reading.documents import read_beginning, read_rows
from quillax.data.reading.formats import SourceFile, first_json_record
from quillax.data.reading.sources import find
from quillax.data.reading.tables import DELIMITERS
from quillax.errors import InputError

_HEADER_CHARACTERS = 4096


def holds_chats(
    paths: Sequence[str], config: DataConfig, is_chat: Callable[[Any], bool] = is_chat
) -> bool:
    """Judged by the first record. Naming a text key asks for plain text."""
    if config.text_key != DataConfig.text_key:
        return False
    for number, found in enumerate(find(paths, quietly=True).documents):
        # Looking into every file of a large corpus would be slow.
        file = _with_kind_of_content(found, config) if number == 0 else found
        if file.has_records:
            for _, record in _filled_rows(file, config):
                return is_chat(record)
    return False


def read_conversations(file: SourceFile, config: DataConfig) -> Iterator[tuple[str, Chat]]:
    """Each chat, after its place for messages."""
    file = _with_kind_of_content(file, config)
    if not file.has_records:
        raise InputError(
            f"{shown(file.location)} is plain text, but other data is chats. Train on one kind, "
            "and use a glob to leave the other out."
        )
    for place, record in _filled_rows(file, config):
        try:
            chat = chat_of(record, is_flat=file.kind == "table")
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        yield place, chat


def _with_kind_of_content(file: SourceFile, config: DataConfig) -> SourceFile:
    """Chats are saved as .txt too. They are known by a table's header, or by their first record."""
    if file.kind not in ("text", None):
        return file
    beginning = read_beginning(file, config)
    if file.is_txt and is_chat(first_json_record(beginning)):
        return file._replace(kind="json")
    header = beginning[:_HEADER_CHARACTERS].splitlines()[:1]
    for delimiter in DELIMITERS:
        if are_chat_columns(next(csv.reader(header, delimiter=delimiter), [])):
            return file._replace(kind="table")
    return file


def _filled_rows(file: SourceFile, config: DataConfig) -> Iterator[tuple[str, Any]]:
    """Without the empty rows that spreadsheets leave."""
    for place, record in read_rows(file, config):
        if not (isinstance(record, dict) and all(map(is_blank, record.values()))):
            yield place, record
