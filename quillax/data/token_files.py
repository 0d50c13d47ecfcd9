"""nanoGPT's and llm.c's .bin files, used where they lie."""

import re

import numpy as np

from quillax.data.sources import SourceFile
from quillax.data.store import checksum, token_type
from quillax.data.stream import ArrayFile
from quillax.data.tokenizer import Tokenizer
from quillax.errors import InputError
from quillax.files import shown

# llm.c starts a file with 256 int32 values: a magic number, a version and the token count.
_HEADER_BYTES = 1024
_TYPE_FOR_MAGIC = {20240520: "<u2", 20240801: "<u4"}

_SAMPLES, _SAMPLE_TOKENS = 4, 2**16


def is_validation(file: SourceFile) -> bool:
    """Whether it is named like val.bin or fineweb_val_000000.bin."""
    name = shown(file.location).rpartition("/")[2].lower()
    return not {"val", "valid", "validation"}.isdisjoint(re.split(r"[^a-z]+", name))


def open_token_file(file: SourceFile, tokenizer: Tokenizer) -> tuple[ArrayFile, int]:
    """The tokens, and a checksum. Of a long file that covers only evenly spaced samples."""
    name = shown(file.location)
    if file.compression:
        raise InputError(f"{name} is a compressed token file. Decompress it first.")
    header = ArrayFile(file.location, np.dtype("<i4"), file.size // 4).read(0, 3).tolist()
    if len(header) == 3 and header[0] in _TYPE_FOR_MAGIC:
        dtype, offset, length = np.dtype(_TYPE_FOR_MAGIC[header[0]]), _HEADER_BYTES, header[2]
    else:
        dtype, offset = np.dtype(token_type(tokenizer.vocab_size)), 0
        length = -(-file.size // dtype.itemsize)
    if file.size != offset + length * dtype.itemsize or not length:
        raise InputError(
            f"{name} is empty or truncated: {file.size:,} bytes are not {length:,} tokens "
            f"of {dtype.itemsize} bytes after a header of {offset}."
        )
    tokens = ArrayFile(file.location, dtype, length, offset)
    starts = range(0, length, max(_SAMPLE_TOKENS, length // _SAMPLES))
    sample = np.concatenate([tokens.read(start, _SAMPLE_TOKENS) for start in starts])
    check_ids(sample, tokenizer, name)
    return tokens, checksum(sample)


def check_ids(ids: np.ndarray, tokenizer: Tokenizer, name: str) -> None:
    """Refuse ids that the model would silently clamp."""
    if ids.size and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
        raise InputError(
            f"{name} holds the id {ids.max() if ids.min() >= 0 else ids.min():,}, which the "
            f"tokenizer {tokenizer} lacks. Name the one that made it with --data.tokenizer."
        )
