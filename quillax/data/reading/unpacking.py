"""A file's content: decompressed, and taken out of an archive that holds nothing else."""

import bz2
import contextlib
import io
import lzma
import posixpath
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from typing import IO, Any, NamedTuple

from quillax.common.files import open_stream, reading, shown
from quillax.data.reading.formats import SourceFile, is_shard
from quillax.errors import InputError

_BUFFER_BYTES = 2**16
_COMPRESSION_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "xz": rb"\xfd7zXZ\x00",
    "bz2": rb"BZh[1-9]1AY&SY",
    "lz4": rb"\x04\x22\x4d\x18",
}
_TAR_SIGNATURE = re.compile(rb".{257}ustar( {2})?\x00", re.DOTALL)
_ZIP_SIGNATURE = b"PK\x03\x04"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_DECODING_ERRORS = (
    EOFError,
    lzma.LZMAError,
    zstd.ZstdError,
    zlib.error,
    tarfile.TarError,
    zipfile.BadZipFile,
)


class Content(NamedTuple):
    stream: IO[bytes]
    head: bytes
    """The first bytes of the stream, which are still to be read."""
    name: str
    """The file's own name, or that of the one in its archive."""
    position: Callable[[], int]
    """How much of the stored file has been read."""


@contextlib.contextmanager
def open_content(file: SourceFile, *, seekable: bool = False) -> Iterator[Content]:
    """`seekable` unpacks into a temporary file, if the content is packed at all."""
    name = shown(file.location)
    with _reporting(name), contextlib.ExitStack() as stack:
        seeks = seekable or name.lower().endswith(".zip")
        stored = stack.enter_context(open_stream(file.location, seekable=seeks))
        plain = _peekable(stored)
        member, unpacked = _unpacked(file, plain, stored)
        if (head := unpacked.peek()).startswith(_LFS_POINTER) and file.kind != "verbatim":
            raise InputError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        stream: IO[bytes] = unpacked
        if seekable:
            stream = stored if unpacked is plain else stack.enter_context(_copy_of(unpacked))
            stream.seek(0)
        yield Content(stream, head, member, stored.tell)


@contextlib.contextmanager
def _reporting(name: str) -> Iterator[None]:
    hint = " If `split` cut this shard from a file, join the pieces with `cat`."
    try:
        with reading(name):
            yield
    except (*_DECODING_ERRORS, InputError) as error:
        message = str(error)
        if not isinstance(error, InputError):
            message = f"{name} is damaged or truncated ({error})."
        raise InputError(message + hint if is_shard(name) else message) from None


def _unpacked(
    file: SourceFile, stream: io.BufferedReader, stored: IO[bytes]
) -> tuple[str, io.BufferedReader]:
    """The content's name, and the content. `stream` reads `stored`."""
    name, is_zip = shown(file.location), stream.peek().startswith(_ZIP_SIGNATURE)
    # pandas writes Parquet's own compression into the name, as in table.parquet.gzip.
    stream = _decompressed(stream, None if file.kind == "parquet" else file.compression)
    if file.kind == "verbatim" or not (is_zip or _TAR_SIGNATURE.match(stream.peek())):
        return name, stream
    member, stream = _from_zip(stored, name) if is_zip else _from_tar(stream, name)
    return member, _decompressed(stream)


@contextlib.contextmanager
def _copy_of(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield copy


class _Blocks(io.RawIOBase):
    """Reads blocks of at most `_BUFFER_BYTES` as a file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._rest or next(self._blocks, b"")
        size = min(len(block), len(buffer))
        buffer[:size], self._rest = block[:size], block[size:]
        return size


def _peekable(stream: IO[bytes]) -> io.BufferedReader:
    return _file_of(_blocks_of(stream))


def _file_of(blocks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(blocks), _BUFFER_BYTES)


def _blocks_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(_BUFFER_BYTES), b"")


def _decompressed(stream: io.BufferedReader, compression: str | None = None) -> io.BufferedReader:
    """By the compression that is named, or else the one that the first bytes show, if any."""
    head, signatures = stream.peek(), _COMPRESSION_SIGNATURES.items()
    compression = compression or next((name for name, s in signatures if re.match(s, head)), None)
    if compression is None:
        return stream
    if compression in _DECOMPRESSORS:
        return _file_of(_joined_streams(stream, _DECOMPRESSORS[compression]))
    import pyarrow

    return _peekable(pyarrow.input_stream(stream, compression=compression))


class _GzipDecompressor:
    """zlib's, with the interface that the others have."""

    def __init__(self) -> None:
        self._inner = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        inner = self._inner
        content = inner.decompress(inner.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = inner.eof, inner.unused_data
        self.needs_input = not inner.unconsumed_tail
        return content


def _zstd_decompressor() -> zstd.ZstdDecompressor:
    # `zstd --long=31` needs a larger window than is allowed by default, or by pyarrow.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]})


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": _GzipDecompressor,
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zstd": _zstd_decompressor,
}


def _joined_streams(file: IO[bytes], new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Every compressed stream in a file. `lzma.open` and `bz2.open` pass over a damaged one."""
    data = file.read(_BUFFER_BYTES)
    while data:
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or file.read(_BUFFER_BYTES)):
                raise EOFError("Truncated compressed stream")
            yield decompressor.decompress(data, _BUFFER_BYTES)
            data = b""
        data = decompressor.unused_data.lstrip(b"\0")  # Zeros may pad a stream.
        while not data and (block := file.read(_BUFFER_BYTES)):
            data = block.lstrip(b"\0")


def _from_tar(stream: IO[bytes], name: str) -> tuple[str, io.BufferedReader]:
    archive = tarfile.open(fileobj=stream, mode="r|")  # noqa: SIM115
    members = (each for each in archive if each.isfile() and _is_visible(each.name))
    if (first := next(members, None)) is None:
        raise InputError(f"{name} is an archive with no file in it.")

    def blocks() -> Iterator[bytes]:
        yield from _blocks_of(archive.extractfile(first) or io.BytesIO())
        if next(members, None):
            raise _several_files(name)
        while stream.read(_BUFFER_BYTES):  # The compression's checksum comes last.
            pass

    return first.name, _file_of(blocks())


def _from_zip(stream: IO[bytes], name: str) -> tuple[str, io.BufferedReader]:
    archive = zipfile.ZipFile(stream)
    members = [each for each in archive.namelist() if _is_visible(each)]
    if "[Content_Types].xml" in members or "mimetype" in members:
        raise InputError(f"{name} is a spreadsheet or a document. Save it as CSV or as text.")
    if len(members) != 1:
        raise _several_files(name)
    try:
        return members[0], _peekable(archive.open(members[0]))
    except RuntimeError as error:  # It is encrypted, or compressed in a way that Python lacks.
        raise InputError(f"Cannot read {name}: {error}. Unpack it first.") from None


def _is_visible(member: str) -> bool:
    """macOS adds a hidden file for each one that it packs."""
    base = posixpath.basename(member)
    return bool(base) and not base.startswith(".")


def _several_files(name: str) -> InputError:
    return InputError(f"{name} is an archive of several files. Unpack it, and name the folder.")
