"""The rows of Parquet and Arrow files, a batch at a time."""

from collections.abc import Iterator
from typing import IO, Any

from quillax.common.files import shown
from quillax.data.reading.formats import SourceFile
from quillax.data.reading.unpacking import Content
from quillax.errors import InputError

BATCH_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class MissingColumn(Exception):
    """Its argument is the columns that there are."""


def columnar_rows(content: Content, file: SourceFile, key: str | None = None) -> Iterator[Any]:
    """Each record, or only its value for `key`."""
    import pyarrow

    row = 0
    batches = _parquet_batches if file.kind == "parquet" else _arrow_batches
    try:
        for batch in batches(content.stream, key):
            for value in (batch if key is None else batch[key]).to_pylist():
                yield value
                row += 1
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        cause, kind = str(error).partition("\n")[0], str(file.kind).capitalize()
        raise InputError(
            f"{shown(file.location)}, row {row + 1}: damaged or truncated {kind} ({cause})"
        ) from None


def _parquet_batches(stream: IO[bytes], key: str | None) -> Iterator[Any]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(
        stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )
    _require(key, table.schema_arrow.names)
    columns = None if key is None else [key]
    return table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)


def _arrow_batches(stream: IO[bytes], key: str | None) -> Iterator[Any]:
    """Of a Feather file, or of a stream such as `datasets` writes."""
    import pyarrow

    is_stream = stream.read(6) != b"ARROW1"
    stream.seek(0)
    if is_stream:
        reader = batches = pyarrow.ipc.open_stream(stream)
    else:
        reader = pyarrow.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    _require(key, reader.schema.names)
    for batch in batches:
        batch.validate(full=True)  # Damaged offsets would otherwise crash the process.
        for start in range(0, batch.num_rows, BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS)
    if is_stream:  # pyarrow takes a cut between batches for the end, and zeros too.
        stream.seek(stream.tell() - len(_END_OF_STREAM))
        if stream.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
            raise pyarrow.ArrowInvalid("the stream does not end with its end marker")


def _require(key: str | None, columns: list[str]) -> None:
    if key is not None and key not in columns:
        raise MissingColumn(columns)
