"""The format of a data file, told by its name or else by its first bytes."""

import json
import posixpath
import re
from typing import Any, Literal, NamedTuple

from quillax.common.files import shown

Kind = Literal["text", "json", "table", "parquet", "arrow", "tokens", "verbatim"]
"""`verbatim` is text whatever it looks like, which is how the first release read it."""

PROSE = ".txt .text .md .markdown .rst .tex .html .htm".split()
CODE = (
    ".py .pyi .pyx .c .h .cc .cpp .cxx .hpp .cu .cuh .rs .go .java .kt .scala .cs .swift .js .jsx "
    ".mjs .ts .tsx .css .rb .php .pl .lua .r .jl .hs .ml .lean .sh .bash .sql"
).split()
_FIRST_KINDS: dict[str, Kind] = {
    **dict.fromkeys([*PROSE, *CODE], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".bin": "tokens",
}
KINDS: dict[str, Kind] = {
    **_FIRST_KINDS,
    **dict.fromkeys([".jsonlines", ".ldjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    ".npy": "tokens",
}
_FIRST_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
COMPRESSIONS = {
    **_FIRST_COMPRESSIONS,
    **dict.fromkeys([".gzip", ".bgz", ".tgz"], "gzip"),
    **dict.fromkeys([".xz", ".lzma", ".txz"], "xz"),
    ".lz4": "lz4",
    ".br": "brotli",
}
_WRAPPERS = {*COMPRESSIONS, ".tar", ".zip", ".snappy"}

# What `split` and TensorFlow Datasets put after the ending of a shard.
SHARD_NUMBER = re.compile(
    r"(?<=\w)([._-](part[._-]?)?\d+(-of-\d+)?|\.part[._-]?[a-z]{2}|\.[a-c][a-z])$"
)
_SIGNATURES: dict[Kind, bytes] = {
    "parquet": rb"PAR1",
    "arrow": rb"ARROW1|\xff\xff\xff\xff",
    "json": rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:',
    "tokens": rb"\x93NUMPY",
}


class SourceFile(NamedTuple):
    location: str
    size: int
    version: str = ""
    kind: Kind | None = None
    """None is a file of no known format, which may be text."""
    is_optional: bool = False
    """A table that lies among other documents. Without the wanted column it is left out."""

    @property
    def has_records(self) -> bool:
        return self.kind in ("json", "table", "parquet", "arrow")

    @property
    def is_txt(self) -> bool:
        """Whether it has the ending that spreadsheets and browsers also give files of records."""
        return self.kind == "text" and ending_of(self.location) == ".txt"

    @property
    def compression(self) -> str | None:
        """The one that its name gives."""
        endings = _split_name(self.location)[1]
        return next((COMPRESSIONS[each] for each in endings if each in COMPRESSIONS), None)


def ending_of(name: str) -> str:
    """The ending that tells the format: `.jsonl` for `shard.JSONL.00.gz`."""
    return posixpath.splitext(_split_name(name)[0])[1]


def is_shard(name: str) -> bool:
    """Whether a number follows a known ending, as in `corpus.jsonl.00`."""
    is_numbered = posixpath.splitext(name.lower())[1] not in {*KINDS, *_WRAPPERS}
    return is_numbered and bool(SHARD_NUMBER.search(name)) and kind_by_name(name) is not None


def kind_by_name(name: str) -> Kind | None:
    return KINDS.get(ending_of(name))


def kind_by_content(head: bytes) -> Kind | None:
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, head)), None)


def first_json_record(beginning: str) -> dict[str, Any]:
    """The object on the first line of a text, which is empty if that line holds anything else."""
    try:
        record = json.loads(beginning.partition("\n")[0])
    except ValueError, RecursionError:
        return {}
    return record if isinstance(record, dict) else {}


def first_release_kind(name: str) -> Kind | None:
    stem, ending = posixpath.splitext(shown(name).lower())
    if ending in _FIRST_COMPRESSIONS:
        ending = posixpath.splitext(stem)[1]
    return _FIRST_KINDS.get(ending)


def _split_name(location: str) -> tuple[str, list[str]]:
    """A file's name up to its format's ending, and the endings of its compression or archive."""
    name, wrappers = posixpath.basename(shown(location)).lower(), []
    while True:
        stem, ending = posixpath.splitext(name)
        if ending in _WRAPPERS:
            name = stem
            wrappers.append(ending)
        elif ending not in KINDS and (number := SHARD_NUMBER.search(name)):
            name = name[: number.start()]
        else:
            return name, wrappers
