"""Files of token ids from nanoGPT, llm.c or NumPy, used where they lie."""

import hashlib
import io
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quillax.common.console import log
from quillax.common.files import shown
from quillax.data.reading.formats import SourceFile
from quillax.data.reading.sources import current_rules
from quillax.data.storage.array_file import BLOCK_BYTES, ArrayFile, count_blocks, hash_blocks
from quillax.data.storage.scanning import scanned
from quillax.data.storage.store import checksum, token_type
from quillax.data.storage.stream import TokenStream
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import Tokenizer

# llm.c starts a file with 256 int32 values: a magic number, a version and the token count.
_HEADER_BYTES = 1024
_TYPE_FOR_MAGIC = {20240520: "<u2", 20240801: "<u4"}
_NPY_MAGIC = b"\x93NUMPY"

_SAMPLES, _SAMPLE_TOKENS = 4, 2**16
_PROBES, _PROBE_TOKENS = 2048, 256
_WIDTH_TOKENS = 4096


class TokenFiles(NamedTuple):
    files: list[ArrayFile]
    checksums: list[int]
    """For the fingerprint. Of a long file, one covers only a few samples."""
    digests: dict[str, str]
    """Hashes of the content, by what they cover: `samples`, and unless it is huge the `whole`."""


def is_validation(file: SourceFile) -> bool:
    """Whether it is named like val.bin or fineweb_val_000000.bin."""
    name = shown(file.location).rpartition("/")[2].lower()
    return not {"val", "valid", "validation"}.isdisjoint(re.split(r"[^a-z]+", name))


def open_token_files(
    sources: Sequence[SourceFile], tokenizer: Tokenizer, *, verify: bool
) -> TokenFiles:
    files, checksums = [], []
    for source in sources:
        files.append(tokens := _open(source, tokenizer))
        sample = np.concatenate([tokens.read(at, _SAMPLE_TOKENS) for at in _sample_starts(tokens)])
        check_ids(sample, tokenizer, shown(source.location))
        checksums.append(checksum(sample.astype(np.uint32)))
    if not (files and verify):
        return TokenFiles(files, checksums, {})
    digests = {"samples": _digest_of_samples(TokenStream(files))}
    files, whole = scanned(files, sources, "Restore it from a copy, and resume.")
    if whole:
        digests["whole"] = whole
        for file in files:
            _check_for_holes(file)
    return TokenFiles(files, checksums, digests)


def check_ids(ids: np.ndarray, tokenizer: Tokenizer, name: str) -> None:
    """Refuse ids that the model would silently clamp."""
    if ids.size and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
        raise InputError(
            f"{name} holds the id {ids.max() if ids.min() >= 0 else ids.min():,}, which the "
            f"tokenizer {tokenizer} lacks. Name the one that made it with --data.tokenizer."
        )


def _open(file: SourceFile, tokenizer: Tokenizer) -> ArrayFile:
    name = shown(file.location)
    head = ArrayFile(file.location, np.dtype("u1"), file.size).read(0, BLOCK_BYTES).tobytes()
    if file.compression or head.startswith(b"PK\x03\x04\x00\x00") or name.endswith(".zip"):
        raise InputError(f"{name} is compressed or pickled. Save its ids as a plain array first.")
    header = np.frombuffer(head, "<i4", min(3, len(head) // 4)).tolist()
    if head.startswith(_NPY_MAGIC):
        dtype, offset, length = _npy_layout(head, name)
    elif len(header) == 3 and header[0] in _TYPE_FOR_MAGIC:
        dtype, offset, length = np.dtype(_TYPE_FOR_MAGIC[header[0]]), _HEADER_BYTES, header[2]
    else:
        dtype, offset = _headerless_type(file, tokenizer), 0
        length = -(-file.size // dtype.itemsize)
    if file.size != offset + length * dtype.itemsize or not length:
        raise InputError(
            f"{name} is empty or truncated: {file.size:,} bytes are not {length:,} tokens "
            f"of {dtype.itemsize} bytes after a header of {offset}."
        )
    return ArrayFile(file.location, dtype, length, offset)


def _npy_layout(head: bytes, name: str) -> tuple[np.dtype, int, int]:
    try:
        version = np.lib.format.read_magic(stream := io.BytesIO(head))
        read_header = np.lib.format.read_array_header_2_0
        if version == (1, 0):
            read_header = np.lib.format.read_array_header_1_0
        shape, is_by_column, dtype = read_header(stream)
    except ValueError as error:
        raise InputError(f"{name} has a damaged header: {error!s:.100}") from None
    if dtype.kind not in "iu" or is_by_column:
        raise InputError(f"{name} is an array of {dtype} {shape}, not rows of token ids.")
    return dtype, stream.tell(), math.prod(shape)


def _headerless_type(file: SourceFile, tokenizer: Tokenizer) -> np.dtype:
    """As narrow as the vocabulary allows, unless the ids were saved as int32 or int64."""
    narrowest = dtype = np.dtype(token_type(tokenizer.vocab_size))
    for wider in np.dtype("<i4"), np.dtype("<i8"):
        if wider.itemsize > dtype.itemsize:
            wide = ArrayFile(file.location, wider, file.size // wider.itemsize)
            sample = [wide.read(start, _WIDTH_TOKENS) for start in _sample_starts(wide)]
            if not (sample and _has_empty_high_halves(np.concatenate(sample))):
                break
            dtype = wider
    if dtype != narrowest and current_rules() == 1:
        log.warning(
            f"{shown(file.location)} holds {dtype.name} ids, but this run has read them as "
            f"{narrowest.name}, and goes on so. Start a new run to read them right."
        )
        return narrowest
    return dtype


def _has_empty_high_halves(values: np.ndarray) -> bool:
    """True of wide ids. Narrow ones, read in pairs, would need every second token to be id 0."""
    values = values[values != 0]
    empty = int(np.sum(values >> (4 * values.itemsize) == 0))
    # A file from a larger vocabulary than was named has some ids that fill both halves.
    return empty == len(values) >= 4 or (len(values) >= 256 and empty > 0.75 * len(values))


def _sample_starts(file: ArrayFile) -> range:
    return range(0, file.length, max(_SAMPLE_TOKENS, file.length // _SAMPLES))


def _digest_of_samples(tokens: TokenStream) -> str:
    count = min(_PROBES, -(-len(tokens) // _PROBE_TOKENS))
    starts = np.arange(count) * (len(tokens) // count)
    return hashlib.sha256(tokens.windows(starts, _PROBE_TOKENS).data).hexdigest()[:16]


def _check_for_holes(file: ArrayFile) -> None:
    """Blocks of zeros between tokens are what a crash or a broken download leaves."""
    assert file.hashes
    hashes = file.hashes.table.read(file.hashes.first, count_blocks(file.size))
    is_zero = hashes == hash_blocks(bytes(BLOCK_BYTES))[0]
    if not is_zero.any():
        return
    message = f"{shown(file.location)} has {np.mean(is_zero):.1%} of its blocks filled with zeros."
    # A run of the first release recorded only its samples. Padding would have shown in them.
    firsts = (file.offset + start * file.dtype.itemsize for start in _sample_starts(file))
    span = _SAMPLE_TOKENS * file.dtype.itemsize
    sampled = [is_zero[count_blocks(first) : (first + span) // BLOCK_BYTES] for first in firsts]
    has_hole = np.any(is_zero[:-2] & ~is_zero[1:-1])
    if current_rules() == 1 and has_hole and not np.concatenate(sampled).any():
        raise InputError(f"{message} It is damaged. Restore it from a copy, and resume.")
    log.warning(f"{message} Unless id 0 pads it, it is damaged.")
