"""The documents in a file of text, JSON or Parquet, as UTF-8, in constant memory."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, Any

from quillax.config import DataConfig
from quillax.data.sources import SourceFile
from quillax.data.tokenizer import to_utf8
from quillax.errors import InputError
from quillax.files import open_stream, reading, shown
from quillax.text import decode, json_records

Piece = tuple[bytes, bool]
"""Some text, and whether it starts a document. Pieces can be encoded apart."""

Advance = Callable[[int], None]
"""Is told how many more bytes of a file have been read."""

PAIR_KEYS = ("source", "target")
PIECE_CHARACTERS = 2**20
MAX_PIECE_CHARACTERS = 2**23
_PARQUET_BATCH = 256

# Every split pattern in use ends a word here, so a cut changes no token.
_WORD_END = re.compile(r"""[^\W_](?=[\s,.;:"\u3001\u3002\uff0c])""")
_ENCODING_REMEDY = "If it is text, name its encoding, as in --data.encoding gbk."


def read_pieces(
    file: SourceFile, config: DataConfig, advance: Advance = lambda _: None
) -> Iterator[Piece]:
    """Every document's pieces. An empty document is one empty piece."""
    name = shown(file.location)
    with reading(name), contextlib.ExitStack() as stack:
        if file.kind == "parquet":
            stream = stack.enter_context(open_stream(file.location, seekable=True))
            texts = _parquet_texts(stream, name, config.text_key, file.size, advance)
        else:
            stream = stack.enter_context(open_stream(file.location))
            chunks = _text_chunks(stream, file, config.encoding, advance)
            if file.kind != "json":
                yield from _pieces(_without_crlf(chunks))
                return
            texts = _json_texts(chunks, name, config.text_key)
        for text in texts:
            if len(text) <= PIECE_CHARACTERS:
                yield to_utf8(text), True
            else:
                starts = range(0, len(text), PIECE_CHARACTERS)
                yield from _pieces(text[at : at + PIECE_CHARACTERS] for at in starts)


def read_rows(file: SourceFile, config: DataConfig) -> Iterator[tuple[str, Any]]:
    """Each whole record of a JSON or Parquet file, after its place for messages."""
    name, is_parquet = shown(file.location), file.kind == "parquet"
    with reading(name), open_stream(file.location, seekable=is_parquet) as stream:
        if is_parquet:
            for row, (record, _) in enumerate(_parquet_rows(stream, name), 1):
                yield f"{name}, row {row}", record
            return
        chunks = _text_chunks(stream, file, config.encoding, lambda _: None)
        for line, record in json_records(chunks, name):
            yield f"{name}, line {line}", record


def read_lines(file: SourceFile, config: DataConfig) -> Iterator[str]:
    """A text file's lines. Only LF and CRLF end one, as `wc -l` counts."""
    with reading(shown(file.location)), open_stream(file.location) as stream:
        chunks = _without_crlf(_text_chunks(stream, file, config.encoding, lambda _: None))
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
    if file.kind in ("json", "parquet"):
        _, first = next(read_rows(file, config), (None, None))
        if is_pair(first) and config.text_key not in first:  # type: ignore[operator]
            sides = (read_pieces(file, replace(config, text_key=key)) for key in PAIR_KEYS)
            return (
                text for both in itertools.zip_longest(*sides) for text, _ in filter(None, both)
            )
    return (text for text, _ in read_pieces(file, config))


def _text_chunks(
    stream: IO[bytes], file: SourceFile, encoding: str, advance: Advance
) -> Iterator[str]:
    content, position = stream, 0
    if file.compression:
        import pyarrow

        content = pyarrow.input_stream(stream, compression=file.compression, buffer_size=2**16)
    for chunk in decode(content, shown(file.location), encoding, _ENCODING_REMEDY):
        advance(stream.tell() - position)
        position = stream.tell()
        yield chunk


def _without_crlf(chunks: Iterator[str]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        text = held + chunk
        held = "\r" * text.endswith("\r")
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
        if not isinstance(text, str | None):
            raise InputError(
                f"{name}, line {line}: expected text in {key!r}, but found {text!r:.60}. "
                "Name a field of text with --data.text-key."
            )
        yield text or ""


def _parquet_texts(
    stream: IO[bytes], name: str, key: str, size: int, advance: Advance
) -> Iterator[str]:
    for row, (value, rows) in enumerate(_parquet_rows(stream, name, key), 1):
        if not isinstance(value, str | bytes | None):
            raise InputError(
                f"{name}: the column {key!r} holds {value!r:.60}, not text. "
                "Name another with --data.text-key."
            )
        try:
            yield value.decode() if isinstance(value, bytes) else value or ""
        except UnicodeDecodeError as error:
            raise InputError(f"{name}, row {row}: not UTF-8 ({error.reason})") from None
        if row % _PARQUET_BATCH == 0:
            advance(size * _PARQUET_BATCH // rows)


def _parquet_rows(
    stream: IO[bytes], name: str, key: str | None = None
) -> Iterator[tuple[Any, int]]:
    """Each record, or its value for `key`, with the number of rows in the file."""
    import pyarrow
    import pyarrow.parquet

    row = 0
    try:
        table = pyarrow.parquet.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        if key is not None and key not in table.schema_arrow.names:
            raise _missing_key(name, key, table.schema_arrow.names)
        columns, rows = None if key is None else [key], table.metadata.num_rows
        for batch in table.iter_batches(_PARQUET_BATCH, columns=columns, use_threads=False):
            for value in (batch if key is None else batch[key]).to_pylist():
                yield value, rows
                row += 1
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{name}, row {row + 1}: damaged or truncated Parquet ({cause})") from None


def _missing_key(place: str, key: str, keys: Any) -> InputError:
    found = ", ".join(f"{each!r:.40}" for each in itertools.islice(keys, 30)) or "none"
    return InputError(
        f"{place} has no field {key!r}. Fields found: {found}. Choose one with --data.text-key, "
        "or use a glob that leaves this file out."
    )
