"""Training a byte-level BPE vocabulary."""

from collections.abc import Iterator

from quillax.common.console import log, progress
from quillax.common.files import PathLike, as_path, writing
from quillax.config import DataConfig
from quillax.data.reading.documents import sample_pieces
from quillax.data.storage.preparation import text_files
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import (
    LLAMA3_PATTERN,
    RESERVED,
    VOCABULARY_FILE,
    Tokenizer,
    split_blank_runs,
)
from quillax.tokenizers.vocabularies import load_tokenizer

SAMPLE_BYTES = 10**9
VOCAB_SIZES = range(256 + len(RESERVED), 2**24 + 1)


def train_tokenizer(
    out: PathLike, config: DataConfig, vocab_size: int, sample_bytes: int = SAMPLE_BYTES
) -> Tokenizer:
    """Learn merges from `config.paths` and save them. The size counts the reserved markers."""
    import rustbpe

    if vocab_size not in VOCAB_SIZES:
        raise InputError(
            f"vocab-size is {vocab_size:,}, but must be from {VOCAB_SIZES[0]} (every byte, and the "
            f"reserved markers) to {VOCAB_SIZES[-1]:,}."
        )
    if sample_bytes < 1:
        raise InputError(f"sample-bytes is {sample_bytes:,}, but must be at least 1.")
    path, files = as_path(out), text_files(config.paths)
    path = path / VOCABULARY_FILE if path.is_dir() else path
    taken = InputError(f"{path} already holds something else. Delete it, or name a new file.")
    try:
        earlier = load_tokenizer(path) if path.exists() else None
    except InputError:
        raise taken from None

    read = 0

    def texts() -> Iterator[str]:
        nonlocal read
        with progress(
            "reading", min(sample_bytes, sum(file.size for file in files)) or 1
        ) as report:
            for piece in sample_pieces(files, config, sample_bytes):
                report(read := read + len(piece))
                yield from split_blank_runs(piece.decode())

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(texts(), vocab_size - len(RESERVED), 256, LLAMA3_PATTERN)
    if not read:
        raise InputError("The data is empty: it holds no text. Name a file with some.")
    ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    # Two merges can spell the same bytes, and tiktoken knows a token by its bytes alone.
    tokenizer = Tokenizer.from_tokens(path.stem, list(dict.fromkeys(bytes(t) for t, _ in ranked)))
    if earlier and earlier.fingerprint != tokenizer.fingerprint:
        raise taken
    if tokenizer.vocab_size < vocab_size:
        log.warning(f"This text yields only {tokenizer.vocab_size:,} tokens, not {vocab_size:,}.")
    with writing(path):
        tokenizer.save(path)
    return tokenizer
