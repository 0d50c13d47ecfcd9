"""Splitting tokens into training and validation, by content alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quillax.data.storage.array_file import ArrayFile
from quillax.data.storage.stream import TokenStream
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import Tokenizer

DEFAULT_FRACTION = 0.05
DEFAULT_MAX_TOKENS = 2**18
MAX_DOCUMENTS = 2_000_000

_HASHES = 2**32
_FEWEST_CANDIDATES = 64


class Indexed(NamedTuple):
    """A token file, with its documents sorted by hash if they are known."""

    tokens: ArrayFile
    documents: ArrayFile | None = None
    lowest_hash: int = 0


def default_fraction(tokens: float) -> float:
    return min(DEFAULT_FRACTION, DEFAULT_MAX_TOKENS / max(1, tokens))


def split(
    files: Sequence[Indexed], fraction: float | None, tokenizer: Tokenizer
) -> tuple[TokenStream, TokenStream]:
    """The training tokens and the held-out ones."""
    whole = TokenStream([file.tokens for file in files])
    if fraction is None:
        fraction = default_fraction(len(whole))
    if all(file.documents for file in files):
        held = _documents_or_tails(files, fraction, len(whole), tokenizer)
    else:
        held = _tail_of_stream(whole, fraction, tokenizer)
    # A tail is scored like any document: after its own end-of-text token, which is trained on too.
    numbers, starts, lengths, document_starts = held.T
    scored = np.c_[numbers, starts, lengths]
    markers = np.c_[numbers, document_starts, np.where(document_starts < starts, 1, 0)]
    validation = np.stack([markers, scored], axis=1)
    return TokenStream(whole.files, _without(whole.files, scored)), TokenStream(
        whole.files, validation
    )


def _documents_or_tails(
    files: Sequence[Indexed], fraction: float, total: int, tokenizer: Tokenizer
) -> np.ndarray:
    """Rows of (file, start, length, start of the document), in the corpus's order."""
    wanted = fraction * total
    candidates = _lowest_hashes(files, fraction, wanted)
    hashes, lengths = candidates[:, 0], candidates[:, 3]

    # Copies of a document share a hash, and stay together so that none leaks into training.
    _, group = np.unique(hashes, return_inverse=True)
    sizes = np.bincount(group, lengths)
    sizes[sizes > min(2 * wanted, (wanted + total) / 2)] = 0
    if sizes.sum() >= wanted / 2:
        chosen = (sizes > 0) & (np.cumsum(sizes) - sizes / 2 <= wanted)
        _, numbers, starts, lengths = candidates[chosen[group]].T
        return np.c_[numbers, starts, lengths, starts]

    share, tails = wanted / lengths.sum(), []
    for number, start, length in candidates[:, 1:].tolist():
        cut = start + 1 + int((length - 1) * (1 - share))
        cut = _clean_cut(files[number].tokens, cut, start + length, tokenizer)
        if cut < start + length:
            tails.append((number, cut, start + length - cut, start))
    return np.array(tails, np.int64).reshape(-1, 4)


def _lowest_hashes(files: Sequence[Indexed], fraction: float, wanted: float) -> np.ndarray:
    """Rows of (hash, file, start, length): enough documents to choose from, and few more."""
    documents = sum(file.documents.length for file in files if file.documents)
    if fraction * documents > MAX_DOCUMENTS:
        raise InputError(
            f"data.validation would hold out about {fraction * documents:,.0f} documents, and the "
            f"limit is {MAX_DOCUMENTS:,}. Use a smaller fraction, or the default."
        )
    share = 2 * fraction + _FEWEST_CANDIDATES / documents
    while True:
        rows = [
            _rows_below(number, file.documents, share)
            for number, file in enumerate(files)
            if file.documents and file.lowest_hash < share * _HASHES
        ]
        candidates = np.concatenate([np.zeros((0, 4), np.int64), *rows])
        if share >= 1 or candidates[:, 3].sum() >= 1.5 * wanted:
            return candidates[np.lexsort((candidates[:, 2], candidates[:, 1]))]
        share *= 4


def _rows_below(number: int, index: ArrayFile, share: float) -> np.ndarray:
    count = int(2 * share * index.length) + 16
    while len(rows := index.read(0, count)) < index.length and rows["hash"][-1] < share * _HASHES:
        count *= 4
    rows = rows[rows["hash"] < share * _HASHES]
    return np.c_[rows["hash"], np.full(len(rows), number), rows["start"], rows["length"]].astype(
        np.int64
    )


def _tail_of_stream(whole: TokenStream, fraction: float, tokenizer: Tokenizer) -> np.ndarray:
    wanted, tails = len(whole) - int(len(whole) * (1 - fraction)), []
    for number, _, length in whole.spans[::-1].tolist():
        if wanted > 0:
            cut = _clean_cut(whole.files[number], max(0, length - wanted), length, tokenizer)
            tails.append((number, cut, length - cut, cut))
            wanted -= length
    return np.array(tails[::-1], np.int64).reshape(-1, 4)


def _clean_cut(file: ArrayFile, cut: int, stop: int, tokenizer: Tokenizer) -> int:
    """Move a cut forward until the text after it encodes to the tokens after it."""
    tokens = file.read(cut, min(128, stop - cut)).tolist()
    for skipped in range(min(64, len(tokens))):
        head = tokens[skipped : skipped + 16]
        if tokenizer.encode(tokenizer.decode(tokens[skipped:]))[:16] == head:
            return cut + skipped
    return cut if len(tokens) > 64 else stop


def _without(files: Sequence[ArrayFile], removed: np.ndarray) -> np.ndarray:
    """The spans left of whole files when sorted, disjoint spans are removed."""
    numbers, lengths = np.arange(len(files)), np.array([file.length for file in files])
    gap_files, gap_starts, gap_lengths = removed.T
    # Rows of (file, position). A span starts with its file or after a gap, and stops likewise.
    starts = np.r_[
        np.c_[numbers, np.zeros_like(numbers)], np.c_[gap_files, gap_starts + gap_lengths]
    ]
    stops = np.r_[np.c_[gap_files, gap_starts], np.c_[numbers, lengths]]
    starts, stops = (edges[np.lexsort((edges[:, 1], edges[:, 0]))] for edges in (starts, stops))
    return np.c_[starts, stops[:, 1] - starts[:, 1]]
