"""Tokenizers of Hugging Face models. The `tokenizers` library defines their ids."""

import functools
import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from quillax.common.hub import (
    CONFIG_FILE,
    GENERATION_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    ModelFiles,
)
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import END_OF_TEXT, Tokenizer, Usage, to_utf8
from quillax.tokenizers.tokenizer_files import (
    Json,
    TokenizerFiles,
    load_backend,
    surrounding_ids,
    with_prefix_space,
)

# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted({*range(256)} - {*_PRINTABLE})
_TO_PRINTABLE = {byte: 256 + number for number, byte in enumerate(_OTHERS)}
_FROM_PRINTABLE = {code: byte for byte, code in _TO_PRINTABLE.items()}
_SPACE = "\u2581"  # SentencePiece's.


class HubMetadata(msgspec.Struct, frozen=True):
    """Metadata that came with a Hugging Face model. Runs store it, and exports write it again."""

    generation: Json = {}
    """The content of generation_config.json."""
    settings: Json = {}
    """Keys of tokenizer_config.json that only other libraries use."""
    templates: dict[str, str] = {}
    """Chat templates other than the default, by name."""
    end_ids: tuple[int, ...] = ()
    """Those that the tokenizer puts after a prompt."""

    @property
    def suppressed_ids(self) -> list[int]:
        """Those that the generation settings forbid wherever they would come."""
        words = self.generation.get("bad_words_ids") or []
        single = [word[0] for word in words if len(word) == 1]
        return [*(self.generation.get("suppress_tokens") or []), *single]


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True, eq=False)
class ImportedTokenizer(Tokenizer):
    definition: str = field(default="", repr=False)
    """The content of tokenizer.json."""
    separator: str = END_OF_TEXT
    """The special token that each document follows."""
    published: HubMetadata = field(default_factory=HubMetadata, repr=False)
    """Named as it is stored in vocabulary.json."""

    @classmethod
    def from_files(cls, files: ModelFiles, generation: Json | None = None) -> "ImportedTokenizer":
        """The `generation` settings suit one model's weights, so a tokenizer alone has none."""
        read = TokenizerFiles(files)
        backend, names = read.backend, read.names
        with files.parsing(TOKENIZER_FILE):
            tokens, special = _vocabulary(backend)

        # As in transformers, the generation settings override the model's.
        ends: list[int] = []
        for name in (GENERATION_FILE, CONFIG_FILE):
            listed = files.record(name, _Ends).eos_token_id
            if listed is not None and listed != []:
                ends = listed if isinstance(listed, list) else [listed]
                break
        if (eos_token := names.get("eos_token")) in special:
            ends.append(special[eos_token])
        stop_ids = tuple(dict.fromkeys(end for end in ends if 0 <= end < len(tokens)))
        start_ids, end_ids = surrounding_ids(backend)

        names_by_id = {number: name for name, number in special.items()}
        candidates = (*start_ids, special.get(END_OF_TEXT), *stop_ids)
        if not (
            separator := next(
                (names_by_id[each] for each in candidates if each in names_by_id), None
            )
        ):
            raise InputError(
                f"{files.name} has no end token. Set eos_token in {TOKENIZER_CONFIG_FILE}."
            )
        templates = dict(read.templates)
        usage = Usage(stop_ids, templates.pop("default", None), names, start_ids)
        extras = HubMetadata(generation or {}, read.other_settings, templates, end_ids)
        tokenizer = cls(files.name, "", tokens, special, usage, backend.to_str(), separator, extras)
        tokenizer.__dict__["_backend"] = _specials_as_text(backend)  # Spares parsing it again.
        return tokenizer

    @property
    def end_of_text(self) -> int:
        return self.special[self.separator]

    @property
    def can_be_generated(self) -> np.ndarray:
        ids = np.arange(self.vocab_size)
        is_defined = (self.byte_lengths > 0) | np.isin(ids, [*self.special.values()])
        return is_defined & ~np.isin(ids, self.published.suppressed_ids)

    @functools.cached_property
    def fingerprint(self) -> str:
        parts = msgspec.json.decode(self.definition)
        deciding = [parts[key] for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")]
        content = msgspec.json.encode([self.separator, deciding], order="sorted")
        return hashlib.sha256(content).hexdigest()[:16]

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        return _ids(self._continuing_backend if continues else self._backend, text)

    def encode_with_special(self, text: str, *, continues: bool = False) -> list[int]:
        return _ids(self._special_continuing_backend if continues else self._special_backend, text)

    def encode_many(self, texts: list[bytes], begins: Sequence[bool]) -> list[np.ndarray]:
        def encoded(backend: Any, wanted: bool) -> Any:
            batch = [t.decode() for t, first in zip(texts, begins, strict=True) if first == wanted]
            return iter(backend.encode_batch_fast(batch, add_special_tokens=False))

        firsts, others = encoded(self._backend, True), encoded(self._continuing_backend, False)
        return [np.array(next(firsts if first else others).ids, np.uint32) for first in begins]

    def decode(self, ids: Iterable[int]) -> str:
        text = super().decode(ids)
        return text.removeprefix(" ") if self.drops_first_space else text

    @functools.cached_property
    def drops_first_space(self) -> bool:
        """SentencePiece's decoder takes off the space that its encoder puts before a text."""
        ids = self.encode("a") if self._adds_a_space else self.encode(" a")
        return self._backend.decode(ids) == "a"

    @functools.cached_property
    def _adds_a_space(self) -> bool:
        return self.decode_bytes(self.encode("a")) == b" a"

    # Four variants: special tokens are parsed or stay text, and a text that continues another
    # gets no prefix space.

    @functools.cached_property
    def _backend(self) -> Any:
        return _specials_as_text(load_backend(self.definition))

    @functools.cached_property
    def _special_backend(self) -> Any:
        return load_backend(self.definition)

    @functools.cached_property
    def _continuing_backend(self) -> Any:
        return _specials_as_text(self._without_space()) if self._adds_a_space else self._backend

    @functools.cached_property
    def _special_continuing_backend(self) -> Any:
        return self._without_space() if self._adds_a_space else self._special_backend

    def _without_space(self) -> Any:
        return load_backend(with_prefix_space(self.definition, False))


def hub_metadata(tokenizer: Tokenizer) -> HubMetadata:
    """Nothing comes with a tokenizer of our own."""
    return tokenizer.published if isinstance(tokenizer, ImportedTokenizer) else HubMetadata()


def without_generation_config(tokenizer: Tokenizer) -> Tokenizer:
    """Also without any end token after prompts, which likewise suits only one model's weights."""
    own = hub_metadata(tokenizer)
    if not (isinstance(tokenizer, ImportedTokenizer) and (own.generation or own.end_ids)):
        return tokenizer
    return replace(tokenizer, published=msgspec.structs.replace(own, generation={}, end_ids=()))


def printable(token: bytes) -> str:
    """A token as byte-level vocabularies spell it."""
    return token.decode("latin-1").translate(_TO_PRINTABLE)


def _specials_as_text(backend: Any) -> Any:
    backend.encode_special_tokens = True
    return backend


def _ids(backend: Any, text: str) -> list[int]:
    return backend.encode(to_utf8(text).decode(), add_special_tokens=False).ids


def _vocabulary(backend: Any) -> tuple[list[bytes], dict[str, int]]:
    """Each id's bytes, and the special tokens."""
    decoder = backend.decoder.__getstate__().decode() if backend.decoder else ""
    if type(backend.model).__name__ != "BPE" or not re.search(f"ByteLevel|{_SPACE}", decoder):
        raise ValueError("Only byte-level BPE and SentencePiece's BPE are implemented.")

    def content(piece: str) -> bytes:
        if "ByteLevel" in decoder:
            return piece.translate(_FROM_PRINTABLE).encode("latin-1", "replace")
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(_SPACE, " ").encode()

    found = {n: content(piece) for piece, n in backend.get_vocab(with_added_tokens=False).items()}
    added = backend.get_added_tokens_decoder()
    for number, token in added.items():
        text = token.content if "ByteLevel" in decoder else token.content.replace(_SPACE, " ")
        found[number] = b"" if token.special else text.encode()
    if not 0 < max(found, default=0) < 2**24:
        raise ValueError("It must have from 2 to 16,777,216 ids.")
    special = {token.content: number for number, token in added.items() if token.special}
    return [found.get(number, b"") for number in range(max(found) + 1)], special
