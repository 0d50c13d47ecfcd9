"""Tokenizers of Hugging Face models. The `tokenizers` library defines their ids."""

import functools
import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from quillax.data.tokenizer import END_OF_TEXT, Tokenizer, Usage, to_utf8
from quillax.errors import InputError
from quillax.hub import (
    CONFIG_FILE,
    GENERATION_FILE,
    NAMES_FILE,
    SETTINGS_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    ModelFiles,
)

NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")

# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted({*range(256)} - {*_PRINTABLE})
_TO_PRINTABLE = {byte: 256 + number for number, byte in enumerate(_OTHERS)}
_FROM_PRINTABLE = {code: byte for byte, code in _TO_PRINTABLE.items()}
_SPACE = "\u2581"  # SentencePiece's.


class _Added(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    add_bos_token: bool | None = None
    chat_template: str | list[_NamedTemplate] | None = None
    additional_special_tokens: list[str | _Added] | None = None


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True, eq=False)
class ImportedTokenizer(Tokenizer):
    definition: str = field(default="", repr=False)
    """The content of tokenizer.json."""
    separator: str = END_OF_TEXT
    """The special token that each document follows."""

    @classmethod
    def from_files(cls, files: ModelFiles) -> "ImportedTokenizer":
        files.require(
            TOKENIZER_FILE, "Save its tokenizer there with transformers' save_pretrained."
        )
        settings = files.record(SETTINGS_FILE, _Settings)
        with files.parsing(SETTINGS_FILE):
            given = files.json(NAMES_FILE) | files.json(SETTINGS_FILE)
            names = {key: _content(given[key]) for key in NAMED_TOKENS if given.get(key)}
        with files.parsing(TOKENIZER_FILE):
            backend = _parsed(files.text(TOKENIZER_FILE) or "")
            added = backend.get_added_tokens_decoder().values()
            also = [*names.values(), *map(_content, settings.additional_special_tokens or [])]
            known = {token.content for token in added if token.special}
            backend.add_special_tokens(
                [
                    name
                    for name in also
                    if name not in known and backend.token_to_id(name) is not None
                ]
            )
            tokens, special = _vocabulary(backend)

        # As in transformers, the generation settings override the model's.
        listed = (files.record(name, _Ends).eos_token_id for name in (GENERATION_FILE, CONFIG_FILE))
        ends: list[int] = next(
            (np.ravel(each).tolist() for each in listed if each not in (None, [])), []
        )
        ends += [special[name] for name in [names.get("eos_token")] if name in special]
        stop_ids = tuple(dict.fromkeys(end for end in ends if 0 <= end < len(tokens)))
        start_ids = _start_ids(backend)
        if settings.add_bos_token and not start_ids and names.get("bos_token") in special:
            start_ids = (special[names["bos_token"]],)

        spelt = {number: name for name, number in special.items()}
        candidates = (*start_ids, special.get(END_OF_TEXT), *stop_ids)
        if not (separator := next((spelt[each] for each in candidates if each in spelt), None)):
            raise InputError(f"{files.name} has no end token. Set eos_token in {SETTINGS_FILE}.")
        template = files.text(TEMPLATE_FILE) or settings.chat_template
        if isinstance(template, list):
            template = next((each.template for each in template if each.name == "default"), None)
        usage = Usage(stop_ids, template, names, start_ids)
        tokenizer = cls(files.name, "", tokens, special, usage, backend.to_str(), separator)
        tokenizer.__dict__["_plain"] = _never_marking(backend)  # Spares parsing it again.
        return tokenizer

    @property
    def end_of_text(self) -> int:
        return self.special[self.separator]

    @property
    def usable(self) -> np.ndarray:
        return (self.byte_lengths > 0) | np.isin(
            np.arange(self.vocab_size), [*self.special.values()]
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        parts = msgspec.json.decode(self.definition)
        deciding = [parts[key] for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")]
        content = msgspec.json.encode([self.separator, deciding], order="sorted")
        return hashlib.sha256(content).hexdigest()[:16]

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        return _ids(self._plain_continuing if continues else self._plain, text)

    def encode_marked(self, text: str, *, continues: bool = False) -> list[int]:
        return _ids(self._marking_continuing if continues else self._marking, text)

    def encode_many(self, texts: list[bytes], begins: Sequence[bool]) -> list[np.ndarray]:
        def encoded(backend: Any, wanted: bool) -> Any:
            batch = [t.decode() for t, first in zip(texts, begins, strict=True) if first == wanted]
            return iter(backend.encode_batch_fast(batch, add_special_tokens=False))

        firsts, others = encoded(self._plain, True), encoded(self._plain_continuing, False)
        return [np.array(next(firsts if first else others).ids, np.uint32) for first in begins]

    def decode(self, ids: Iterable[int]) -> str:
        text = super().decode(ids)
        return text.removeprefix(" ") if self._adds_a_space else text

    @functools.cached_property
    def _adds_a_space(self) -> bool:
        return self.decode_bytes(self.encode("a")) == b" a"

    @functools.cached_property
    def _plain(self) -> Any:
        return _never_marking(_parsed(self.definition))

    @functools.cached_property
    def _marking(self) -> Any:
        return _parsed(self.definition)

    @functools.cached_property
    def _plain_continuing(self) -> Any:
        return _never_marking(self._without_space()) if self._adds_a_space else self._plain

    @functools.cached_property
    def _marking_continuing(self) -> Any:
        return self._without_space() if self._adds_a_space else self._marking

    def _without_space(self) -> Any:
        """SentencePiece puts a space before a text, in any of three places."""
        off = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}

        def changed(part: Any) -> Any:
            if isinstance(part, dict):
                return {key: off.get(key, changed(value)) for key, value in part.items()}
            return [*map(changed, part)] if isinstance(part, list) else part

        parts = msgspec.json.decode(self.definition)
        parts |= {key: changed(parts[key]) for key in ("normalizer", "pre_tokenizer")}
        return _parsed(msgspec.json.encode(parts).decode())


def printable(token: bytes) -> str:
    """A token as byte-level vocabularies spell it."""
    return token.decode("latin-1").translate(_TO_PRINTABLE)


def _parsed(definition: str) -> Any:
    import tokenizers

    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException"):  # All that it raises.
            raise
        raise InputError(f"The tokenizer is damaged: {error}") from None
    # A tokenizer that was saved after use remembers these.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _never_marking(backend: Any) -> Any:
    backend.encode_special_tokens = True
    return backend


def _ids(backend: Any, text: str) -> list[int]:
    return backend.encode(to_utf8(text).decode(), add_special_tokens=False).ids


def _content(token: Any) -> str:
    token = msgspec.convert(token, str | _Added) if isinstance(token, dict | list | int) else token
    return token.content if isinstance(token, _Added) else str(token)


def _start_ids(backend: Any) -> tuple[int, ...]:
    probe = backend.encode("a")
    return tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])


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
        found[number] = b"" if token.special else token.content.replace(_SPACE, " ").encode()
    if not 0 < max(found, default=0) < 2**24:
        raise ValueError("It must have from 2 to 16,777,216 ids.")
    special = {token.content: number for number, token in added.items() if token.special}
    return [found.get(number, b"") for number in range(max(found) + 1)], special
