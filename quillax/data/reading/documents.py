"""The documents and records in a file of any format, in constant memory."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from quillax.common.console import log
from quillax.common.files import shown
from quillax.common.text import decode, json_records
from quillax.config import DataConfig
from quillax.data.reading import tables
from quillax.data.reading.columnar import BATCH_ROWS, MissingColumn, columnar_rows
from quillax.data.reading.formats import SourceFile, first_json_record
from quillax.data.reading.sources import current_rules
from quillax.data.reading.unpacking import Content, open_content
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import to_utf8

Piece = tuple[bytes, bool]
"""Some text, and whether it starts a document. Pieces can be encoded apart."""

Advance = Callable[[int], None]
"""Is told how many more bytes of a file have been read."""

PAIR_KEYS = ("source", "target")
PIECE_CHARACTERS = 2**20
MAX_PIECE_CHARACTERS = 2**23
_COLUMNAR = ("parquet", "arrow")
# Each layout of chats and of pairs has one of these columns, which tells a table's header.
_RECORD_COLUMNS = (
    "messages conversations conversation instruction prompt question query "
    "output response completion answer solution target"
).split()

# Every split pattern in use ends a word here, so a cut changes no token.
_WORD_END = re.compile(r"""[^\W_](?=[\s,.;:"\u3001\u3002\uff0c])""")
_ENCODING_REMEDY = "If it is text, name its encoding, as in --data.encoding gbk."


def read_pieces(
    file: SourceFile, config: DataConfig, advance: Advance = lambda _: None
) -> Iterator[Piece]:
    """Every document's pieces. An empty document is one empty piece."""
    with open_content(file, seekable=file.kind in _COLUMNAR) as content:
        if file.kind in _COLUMNAR:
            texts = _columnar_texts(content, file, config.text_key, advance)
        else:
            chunks = _text_chunks(content, file, config.encoding, advance)
            first = next(chunks, "")
            chunks = itertools.chain([first], chunks)
            if file.kind == "json" or (file.is_txt and config.text_key in first_json_record(first)):
                texts = _json_texts(chunks, shown(file.location), config.text_key)
            elif _is_table(file, first, config.text_key):
                texts = _table_texts(chunks, file, config.text_key)
            else:
                yield from _pieces(_without_crlf(chunks))
                return
        for text in texts:
            if len(text) <= PIECE_CHARACTERS:
                yield to_utf8(text), True
            else:
                starts = range(0, len(text), PIECE_CHARACTERS)
                yield from _pieces(text[at : at + PIECE_CHARACTERS] for at in starts)


def read_rows(file: SourceFile, config: DataConfig) -> Iterator[tuple[str, Any]]:
    """Each whole record of a file that has records, after its place for messages."""
    for place, record in _stored_rows(file, config):
        yield place, record if current_rules() == 1 else _without_nan(record)


def _without_nan(value: Any) -> Any:
    """NaN is how pandas writes a blank."""
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return None if _is_nan(value) else value


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _stored_rows(file: SourceFile, config: DataConfig) -> Iterator[tuple[str, Any]]:
    name = shown(file.location)
    with open_content(file, seekable=file.kind in _COLUMNAR) as content:
        if file.kind in _COLUMNAR:
            for row, record in enumerate(columnar_rows(content, file), 1):
                yield f"{name}, row {row}", record
            return
        chunks = _text_chunks(content, file, config.encoding)
        if file.kind == "table":
            wanted = [*_RECORD_COLUMNS, config.text_key]
            table = tables.Table(chunks, name, wanted)
            if file.is_optional and set(wanted).isdisjoint(table.columns):
                return
            records: Iterator[tuple[int, Any]] = table.rows()
        else:
            records = json_records(chunks, name)
        for line, record in records:
            yield f"{name}, line {line}", record


def read_beginning(file: SourceFile, config: DataConfig) -> str:
    """The first megabyte or so of a text file."""
    with open_content(file) as content:
        return next(_text_chunks(content, file, config.encoding), "")


def read_lines(file: SourceFile, config: DataConfig) -> Iterator[str]:
    """A text file's lines. Only LF and CRLF end one, as `wc -l` counts."""
    with open_content(file) as content:
        chunks = _without_crlf(_text_chunks(content, file, config.encoding))
        held: list[str] = []
        for chunk in chunks:
            *lines, rest = chunk.split("\n")
            for line in lines:
                yield "".join([*held, line])
                held = []
            held.append(rest)
        if last := "".join(held):
            yield last


def is_pair(record: Any) -> bool:
    return isinstance(record, dict) and all(isinstance(record.get(key), str) for key in PAIR_KEYS)


def sample_pieces(files: list[SourceFile], config: DataConfig, size: int) -> Iterator[bytes]:
    """About `size` bytes of text, from the start of each file in proportion to its size."""
    total, allowance = sum(file.size for file in files), 0.0
    for file in files:
        allowance += size * (file.size / total if total else 1 / len(files))
        for text in _all_text(file, config) if allowance > 0 else ():
            yield text
            if (allowance := allowance - len(text)) <= 0:
                break


def _all_text(file: SourceFile, config: DataConfig) -> Iterator[bytes]:
    """A file's documents, or both sides of its pairs."""
    if file.has_records:
        _, first = next(read_rows(file, config), ("", {}))
        if is_pair(first) and config.text_key not in first:
            sides = (read_pieces(file, replace(config, text_key=key)) for key in PAIR_KEYS)
            return (
                text for both in itertools.zip_longest(*sides) for text, _ in filter(None, both)
            )
    return (text for text, _ in read_pieces(file, config))


def _text_chunks(
    content: Content, file: SourceFile, encoding: str, advance: Advance = lambda _: None
) -> Iterator[str]:
    name, position = shown(file.location), 0
    if file.kind is None and not encoding.lower().startswith(("utf-16", "utf-32")):
        _refuse_binary(content.head, name)
    for chunk in decode(content.stream, name, encoding, _ENCODING_REMEDY):
        advance(content.position() - position)
        position = content.position()
        yield chunk


def _refuse_binary(head: bytes, name: str) -> None:
    has_utf16_mark = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    if head.startswith(b"%PDF-") or (b"\0" in head and not has_utf16_mark):
        raise InputError(
            f"{name} is binary, and of no format that is read. Unpack it, or save it as text, "
            "JSON Lines, CSV, Parquet or Arrow."
        )


def _is_table(file: SourceFile, beginning: str, key: str) -> bool:
    if file.kind is None:
        return tables.begins_with_header(beginning, key, tables.DELIMITERS)
    if file.is_txt:
        return tables.begins_with_header(beginning, key, "\t")
    return file.kind == "table"


def _without_crlf(chunks: Iterator[str]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        text = held + chunk
        held = "\r" if text.endswith("\r") else ""
        yield text.removesuffix(held).replace("\r\n", "\n")
    yield held


def _pieces(chunks: Iterator[str]) -> Iterator[Piece]:
    """One long text, cut by content alone, so that the file's encoding cannot move a cut."""
    text, first = "", True
    for chunk in chunks:
        text += chunk
        while len(text) > PIECE_CHARACTERS:
            word = _WORD_END.search(text, PIECE_CHARACTERS, MAX_PIECE_CHARACTERS)
            if word is None and len(text) <= MAX_PIECE_CHARACTERS:
                break
            cut = word.end() if word else MAX_PIECE_CHARACTERS
            yield to_utf8(text[:cut]), first
            text, first = text[cut:], False
    yield to_utf8(text), first


def _json_texts(chunks: Iterator[str], name: str, key: str) -> Iterator[str]:
    for line, record in json_records(chunks, name):
        text = record
        if isinstance(record, dict):
            if key not in record:
                raise _missing_key(f"{name}, line {line}", key, record)
            text = record[key]
        if _is_nan(text):
            text = None
        if not isinstance(text, str | None):
            raise InputError(
                f"{name}, line {line}: expected text in {key!r}, but found {text!r:.60}. "
                "Name a field of text with --data.text-key."
            )
        yield text or ""


def _table_texts(chunks: Iterator[str], file: SourceFile, key: str) -> Iterator[str]:
    name = shown(file.location)
    table = tables.Table(chunks, name, [key])
    if key in table.columns:
        yield from (row[key] for _, row in table.rows())
    elif file.is_optional:
        log.info(f"Skipped {name}: it has no column {key!r}.")
    elif table.columns:
        raise _missing_key(name, key, table.columns)


def _columnar_texts(
    content: Content, file: SourceFile, key: str, advance: Advance
) -> Iterator[str]:
    name, position = shown(file.location), 0
    try:
        for row, value in enumerate(columnar_rows(content, file, key), 1):
            if _is_nan(value):
                value = None
            if not isinstance(value, str | bytes | None):
                raise InputError(
                    f"{name}: the column {key!r} holds {value!r:.60}, not text. "
                    "Name another with --data.text-key."
                )
            try:
                yield value.decode() if isinstance(value, bytes) else value or ""
            except UnicodeDecodeError as error:
                raise InputError(f"{name}, row {row}: not UTF-8 ({error.reason})") from None
            if row % BATCH_ROWS == 0:
                advance(content.position() - position)
                position = content.position()
    except MissingColumn as error:
        raise _missing_key(name, key, error.args[0]) from None


def _missing_key(place: str, key: str, keys: Iterable[str]) -> InputError:
    found = ", ".join(f"{each!r:.40}" for each in itertools.islice(keys, 30)) or "none"
    return InputError(
        f"{place} has no field {key!r}. Fields found: {found}. Choose one with --data.text-key, "
        "or use a glob that leaves this file out."
    )
