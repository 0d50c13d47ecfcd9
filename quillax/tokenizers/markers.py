"""Documents whose text spells special tokens, as a chat does once a template has rendered it."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from quillax.common.console import log
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import END_OF_TEXT, END_OF_TURN, Tokenizer

_EDGE_BYTES = 256
HOW_TO_PARSE = "Use --data.special-tokens parse to read such spellings as special tokens"


def refusing_rendered_chats(
    pieces: Iterable[tuple[bytes, bool]], name: str, tokenizer: Tokenizer
) -> Iterator[tuple[bytes, bool]]:
    """A file's pieces. A document that opens with a marker or ends as a turn does is refused.

    One that only mentions a marker passes, since any large crawl has some.
    """
    markers = {spelling for spelling in tokenizer.special if spelling != END_OF_TEXT}
    ends = {END_OF_TURN, *map(tokenizer.special_names.get, tokenizer.stop_ids)}
    openings = tuple(marker.encode() for marker in markers)
    first_bytes = {opening[:1] for opening in openings}
    closings = tuple(marker.encode() for marker in markers & ends)
    separator = END_OF_TEXT.encode()
    should_warn = END_OF_TEXT in tokenizer.special
    document = 0
    for text, begins in pieces:
        if begins:
            document += 1
        head = text[:_EDGE_BYTES].lstrip().removeprefix(separator)
        tail = text[-_EDGE_BYTES:].rstrip().removesuffix(separator).rstrip()
        opens = begins and head[:1] in first_bytes and head.startswith(openings)
        if opens or tail.endswith(closings):
            marker = next(m for m in openings if (head if opens else tail).count(m)).decode()
            raise InputError(
                f"{name}: document {document:,} spells the chat marker {marker}, which would be "
                f"learnt as ordinary text. {HOW_TO_PARSE}, or --data.special-tokens text to keep "
                "them as text. To score only the replies, give the chats as messages."
            )
        if should_warn and separator in text:
            log.warning(f"{name} spells {END_OF_TEXT}, which stays text. {HOW_TO_PARSE}.")
            should_warn = False
        yield text, begins


def is_rendered_prompt(text: str, tokenizer: Tokenizer) -> bool:
    """Whether a prompt opens with a marker and has another, as a template leaves it."""
    markers = tokenizer.special_pattern
    return bool(markers.match(text.lstrip())) and len(markers.findall(text)) > 1


def parsed_ids(
    tokenizer: Tokenizer, texts: Sequence[bytes], begins: Sequence[bool]
) -> tuple[np.ndarray, np.ndarray]:
    """All ids end to end, with spellings read as special tokens, and how many each text has."""
    pieces = []
    for text, first in zip(texts, begins, strict=True):
        ids = tokenizer.encode_with_special(text.decode(), continues=not first)
        # The store puts this token between documents, so one at an edge would be doubled.
        if first and len(ids) > 1 and ids[0] == tokenizer.end_of_text:
            del ids[0]
        if len(ids) > 1 and ids[-1] == tokenizer.end_of_text:
            del ids[-1]
        pieces.append(np.array(ids, np.uint32))
    return np.concatenate(pieces), np.array([len(piece) for piece in pieces])
