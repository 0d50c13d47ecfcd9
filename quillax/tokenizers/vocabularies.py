"""Finding a tokenizer by name or path."""

from typing import ClassVar

import msgspec

from quillax.common import hub
from quillax.common.files import PathLike, as_path
from quillax.common.records import read_record
from quillax.errors import InputError, suggest
from quillax.tokenizers.imported_tokenizer import HubMetadata, ImportedTokenizer
from quillax.tokenizers.tokenizer import (
    END_OF_TEXT,
    FORMAT_VERSION,
    SINGLE_BYTES,
    VOCABULARY_FILE,
    Tokenizer,
    Usage,
)

# Sizes are listed so that a run can be planned without a download.
STOCK_SIZES = {
    "gpt2": 50_257,
    "r50k_base": 50_257,
    "p50k_base": 50_281,
    "cl100k_base": 100_277,
    "o200k_base": 200_019,
}


class _Saved(msgspec.Struct):
    VERSION: ClassVar[int] = FORMAT_VERSION

    format_version: int
    name: str
    pattern: str
    special: dict[str, int]
    tokens: list[bytes]
    usage: Usage = Usage()
    definition: str | None = None
    separator: str = END_OF_TEXT
    published: HubMetadata = HubMetadata()


def load_tokenizer(source: PathLike) -> Tokenizer:
    """`bytes`, a tiktoken name, a saved tokenizer, a prepared folder, or a model."""
    if source == "bytes":
        return Tokenizer.from_tokens("bytes", SINGLE_BYTES)
    if source in STOCK_SIZES:
        return _from_tiktoken(str(source))
    if hub.is_hugging_face(source):
        return ImportedTokenizer.from_files(hub.ModelFiles(source))
    path = as_path(source)
    if not path.exists():
        advice = suggest(str(source), ["bytes", *STOCK_SIZES])
        raise InputError(f"The tokenizer {source} is neither a known name nor a path. {advice}")
    saved = read_record(path / VOCABULARY_FILE if path.is_dir() else path, _Saved)
    base_fields = saved.name, saved.pattern, saved.tokens, saved.special, saved.usage
    ids = saved.special.get(saved.separator, -1), *saved.usage.stop_ids, *saved.usage.start_ids
    has_bytes = saved.definition or set(SINGLE_BYTES) <= set(saved.tokens)
    if not (has_bytes and all(0 <= each < len(saved.tokens) for each in ids)):
        raise InputError(f"{path} is damaged: it lacks the end-of-text token or a single byte.")
    if saved.definition:
        return ImportedTokenizer(*base_fields, saved.definition, saved.separator, saved.published)
    return Tokenizer(*base_fields)


def _from_tiktoken(name: str) -> Tokenizer:
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

    try:
        encoding = ENCODING_CONSTRUCTORS[name]()
    except OSError as error:
        raise InputError(
            f"Could not download the {name} vocabulary ({type(error).__name__}). On a machine with "
            f"a network, run quillax.load_tokenizer({name!r}).save('{name}.json'); then pass that "
            "local file as --data.tokenizer."
        ) from None
    tokens = [b""] * STOCK_SIZES[name]
    for token, rank in encoding["mergeable_ranks"].items():
        tokens[rank] = token
    return Tokenizer(name, encoding["pat_str"], tokens, encoding["special_tokens"])
