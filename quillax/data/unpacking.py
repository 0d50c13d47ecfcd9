"""A file's content: decompressed, and taken out of an archive that holds nothing else."""

import contextlib
import io
import lzma
import posixpath
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from quillax.data.formats import SourceFile
from quillax.errors import InputError
from quillax.files import open_stream, reading, shown

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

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
_DECODING_ERRORS = lzma.LZMAError, zstd.ZstdError, zlib.error, tarfile.TarError, zipfile.BadZipFile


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
    with reading(name), contextlib.ExitStack() as stack:
        seeks = seekable or name.lower().endswith(".zip")
        stored = stack.enter_context(open_stream(file.location, seekable=seeks))
        try:
            unread = plain = _peekable(stored)
            # pandas writes Parquet's own compression into the name, as in table.parquet.gzip.
            named = None if file.kind == "parquet" else file.compression
            if compression := named or _compression_of(plain.peek()):
                unread = _peekable(_decompressed(plain, compression))
            member = name
            if file.kind != "verbatim" and _TAR_SIGNATURE.match(unread.peek()):
                member, unread = _from_tar(unread, name)
            elif file.kind != "verbatim" and plain.peek().startswith(_ZIP_SIGNATURE):
                member, unread = _from_zip(stored, name)
            if (head := unread.peek()).startswith(_LFS_POINTER) and file.kind != "verbatim":
                raise InputError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")

            stream: IO[bytes] = unread
            if seekable and unread is plain:
                stream = stored
            elif seekable:
                stream = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(unread, stream)
            if seekable:
                stream.seek(0)
            yield Content(stream, head, member, stored.tell)
        except (*_DECODING_ERRORS, EOFError) as error:
            raise InputError(f"{name} is damaged or truncated ({error}).") from None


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


def _peekable(source: IO[bytes] | Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(_blocks_of(source)), _BUFFER_BYTES)


def _blocks_of(source: Any) -> Iterator[bytes]:
    return iter(lambda: source.read(_BUFFER_BYTES), b"") if hasattr(source, "read") else source


def _compression_of(head: bytes) -> str | None:
    signatures = _COMPRESSION_SIGNATURES.items()
    return next((name for name, start in signatures if re.match(start, head)), None)


def _decompressed(stream: IO[bytes], compression: str) -> IO[bytes] | Iterator[bytes]:
    if compression == "xz":
        return _joined_streams(stream, lzma.LZMADecompressor)
    if compression == "zstd":
        # `zstd --long=31` needs a larger window than is allowed by default, or by pyarrow.
        window = zstd.DecompressionParameter.window_log_max
        options: dict[int, int] = {window: window.bounds()[1]}
        return _joined_streams(stream, lambda: zstd.ZstdDecompressor(options=options))
    import pyarrow

    return pyarrow.input_stream(stream, compression=compression)


def _joined_streams(file: IO[bytes], new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Every compressed stream in a file. `lzma.open` ends in silence at a damaged later one."""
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
        yield from _blocks_of(archive.extractfile(first))
        if next(members, None):
            raise _several_files(name)
        while stream.read(_BUFFER_BYTES):  # The compression's checksum comes last.
            pass

    return first.name, _peekable(blocks())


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
