"""Files of chats."""

from collections.abc import Iterator, Sequence
from typing import Any

from quillax.config import DataConfig
from quillax.data.cells import is_blank
from quillax.data.chat_layouts import Chat, chat_of, is_chat
from quillax.data.documents import read_rows
from quillax.data.sources import SourceFile, find
from quillax.errors import InputError
from quillax.files import shown


def holds_chats(paths: Sequence[str], config: DataConfig) -> bool:
    """Judged by the first record. Naming a text key asks for plain text."""
    if config.text_key != DataConfig.text_key:
        return False
    for file in find(paths, quietly=True).documents:
        if file.kind in ("json", "parquet"):
            for _, record in _filled_rows(file, config):
                return is_chat(record)
    return False


def read_conversations(file: SourceFile, config: DataConfig) -> Iterator[tuple[str, Chat]]:
    """Each chat, after its place for messages."""
    if file.kind not in ("json", "parquet"):
        raise InputError(
            f"{shown(file.location)} is plain text, but other data is chats. Train on one kind, "
            "and use a glob to leave the other out."
        )
    for place, record in _filled_rows(file, config):
        try:
            chat = chat_of(record, is_flat=file.kind in ("csv", "tsv"))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        yield place, chat


def _filled_rows(file: SourceFile, config: DataConfig) -> Iterator[tuple[str, Any]]:
    """Without the empty rows that spreadsheets leave."""
    for place, record in read_rows(file, config):
        if not (isinstance(record, dict) and all(map(is_blank, record.values()))):
            yield place, record
