"""A Hugging Face tokenizer's files: tokenizer.json, as the settings beside it change it."""

from typing import Any

import msgspec

from quillax.common.hub import (
    ADDED_TOKENS_FILE,
    CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    ModelFiles,
)
from quillax.errors import InputError

Json = dict[str, Any]

_END = "<|endoftext|>"
# The classes of transformers that have rules of their own, and the tokens that they assume.
_CLASS_TOKENS = {
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": {"eos_token": _END, "pad_token": _END, "unk_token": _END},
}
_FAMILY_CLASSES = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_UNIMPLEMENTED = (
    "fast_tokenizer_files",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)
# Quillax does not use these, and an export hands them on.
_PASSED_THROUGH = ("padding_side", "truncation_side", "split_special_tokens")


class _Token(msgspec.Struct):
    content: str
    special: bool = False
    normalized: bool | None = None
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    split_special_tokens: bool | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None
    added_tokens_decoder: dict[int, _Token] | None = None
    additional_special_tokens: list[str | _Token] | None = None
    extra_special_tokens: list[str | _Token] | dict[str, str | _Token] | None = None


class _Model(msgspec.Struct):
    model_type: str | None = None
    tokenizer_class: str | None = None
    vocab_size: Any = None


class TokenizerFiles:
    """Follows tokenizer.json, even where transformers 5 would rebuild the tokenizer its own way."""

    def __init__(self, files: ModelFiles) -> None:
        files.require(
            TOKENIZER_FILE, "Save its tokenizer there with transformers' save_pretrained."
        )
        self._files, self._model = files, files.record(CONFIG_FILE, _Model)
        settings, legacy = files.json(TOKENIZER_CONFIG_FILE), files.json(SPECIAL_TOKENS_FILE)
        # As in transformers, special_tokens_map.json wins only over settings of the old format.
        self._raw_settings = (
            legacy | settings if "added_tokens_decoder" in settings else settings | legacy
        )
        with files.parsing(TOKENIZER_CONFIG_FILE):
            self._settings = msgspec.convert(self._raw_settings, _Settings, str_keys=True)
            for key in _UNIMPLEMENTED:
                if self._raw_settings.get(key):
                    raise InputError(f"{key} is not implemented.")
            self.templates = self._templates()
            if self._settings.split_special_tokens and self.templates:
                raise InputError("split_special_tokens is not implemented with a chat template.")
            declared = self._settings.tokenizer_class or self._model.tokenizer_class or ""
            usual = _FAMILY_CLASSES.get(self._model.model_type or "", "")
            self._class = declared.removesuffix("Fast") or usual
        with files.parsing(TOKENIZER_FILE):
            self.backend = load_backend(self._definition())
        with files.parsing(TOKENIZER_CONFIG_FILE):
            self.names = self._names()
            self._add_tokens()
            self._add_start_token()
        self._drop_tokens_without_embeddings()

    @property
    def other_settings(self) -> Json:
        """What else an export's tokenizer_config.json needs, to be as this one is."""
        kept = {
            key: self._raw_settings[key] for key in _PASSED_THROUGH if key in self._raw_settings
        }
        if self._class == "LlamaTokenizer":
            kept.setdefault("padding_side", "left")
        if additional := self._additional_special_tokens():
            kept["additional_special_tokens"] = additional
        return kept

    def _definition(self) -> str:
        definition, wanted = self._files.text(TOKENIZER_FILE) or "", self._settings.add_prefix_space
        if self._class == "GPT2Tokenizer":
            return with_prefix_space(definition, bool(wanted))
        if self._class == "LlamaTokenizer" and wanted is False:
            return with_prefix_space(definition, False)
        if self._class == "Qwen2Tokenizer" and wanted:
            return with_prefix_space(definition, True)
        return definition

    def _templates(self) -> dict[str, str]:
        """By name. Files outrank the settings."""
        found = self._files.additional_templates()
        if default := self._files.text(TEMPLATE_FILE):
            found["default"] = default
        given = self._settings.chat_template
        if found or not given:
            return found
        if isinstance(given, list):
            return {each.name: each.template for each in given}
        return {"default": given} if isinstance(given, str) else given

    def _names(self) -> dict[str, str]:
        """The spellings of `bos_token` and its like."""
        assumed = _CLASS_TOKENS.get(self._class, {})
        given: Json = {
            key: name for key, name in assumed.items() if self._has(name)
        } | self._raw_settings
        if isinstance(self._settings.extra_special_tokens, dict):
            given |= self._raw_settings["extra_special_tokens"]
        return {
            key: _content(msgspec.convert(token, str | _Token))
            for key, token in given.items()
            if key.endswith("_token") and token and not key.startswith("add_")
        }

    def _additional_special_tokens(self) -> list[str]:
        extra = self._settings.extra_special_tokens
        listed = extra if extra and isinstance(extra, list) else None
        return [*map(_content, listed or self._settings.additional_special_tokens or [])]

    def _add_tokens(self) -> None:
        """The settings may list tokens that tokenizer.json lacks, or give them other flags."""
        from tokenizers import AddedToken

        special = [*self.names.values(), *self._additional_special_tokens()]
        present = self.backend.get_added_tokens_decoder()
        listed = self._settings.added_tokens_decoder
        if listed is None:
            legacy = self._files.record(ADDED_TOKENS_FILE, dict[str, int])
            listed = {
                number: _Token(content, special=content in special)
                for content, number in legacy.items()
                if number not in present
            }
        for number, token in sorted(listed.items()):
            flags = msgspec.structs.asdict(token)
            if token.normalized is None:
                flags["normalized"] = not token.special
            added = AddedToken(**flags)
            if number not in present or present[number] != added:
                self.backend.add_tokens([added])
        present = self.backend.get_added_tokens_decoder()
        known = {token.content for token in present.values() if token.special}
        self.backend.add_special_tokens([name for name in special if name not in known])

    def _add_start_token(self) -> None:
        """Only Llama's class in transformers 4 reads `add_bos_token`. All read the definition."""
        from tokenizers.processors import TemplateProcessing

        name = self.names.get("bos_token")
        is_asked = self._class == "LlamaTokenizer" and self._settings.add_bos_token
        if name and is_asked and not any(surrounding_ids(self.backend)):
            start = {"id": "start", "ids": [self.backend.token_to_id(name)], "tokens": [name]}
            self.backend.post_processor = TemplateProcessing(
                single="start $A", pair="start $A start:1 $B:1", special_tokens=[start]
            )

    def _drop_tokens_without_embeddings(self) -> None:
        """A padding token is often added to a tokenizer, and not to its model."""
        size = self._model.vocab_size
        if not isinstance(size, int) or self.backend.get_vocab_size() <= size:
            return
        parts = msgspec.json.decode(self.backend.to_str())
        parts["added_tokens"] = [
            token for token in parts["added_tokens"] if token["id"] < size or not token["special"]
        ]
        self.backend = load_backend(msgspec.json.encode(parts).decode())

    def _has(self, token: str) -> bool:
        return self.backend.token_to_id(token) is not None


def load_backend(definition: str) -> Any:
    """The `tokenizers` library's tokenizer for the content of a tokenizer.json."""
    import tokenizers

    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except BaseException as error:
        if type(error).__name__ not in ("Exception", "PanicException"):  # All that it raises.
            raise
        raise InputError(f"The tokenizer is damaged: {error}") from None
    # A tokenizer that was saved after training remembers these.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def with_prefix_space(definition: str, wanted: bool) -> str:
    """Byte-level BPE can gain its space before a text. SentencePiece's can only lose it."""
    off = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
    values = {"add_prefix_space": True} if wanted else off

    def changed(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: values.get(key, changed(value)) for key, value in part.items()}
        return [*map(changed, part)] if isinstance(part, list) else part

    parts = msgspec.json.decode(definition, type=Json)
    parts |= {key: changed(parts.get(key)) for key in ("normalizer", "pre_tokenizer")}
    decoder = parts.get("decoder")
    if not wanted and isinstance(decoder, dict) and decoder.get("type") == "Sequence":
        # It would take off a space that is the text's own.
        steps = msgspec.convert(decoder.get("decoders"), list[Json])
        decoder["decoders"] = [step for step in steps if step.get("type") != "Strip"]
    return msgspec.json.encode(parts).decode()


def surrounding_ids(backend: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The special tokens that the tokenizer puts before a text, and those that it puts after."""
    probe = backend.encode("a")
    own = [at for at, is_added in enumerate(probe.special_tokens_mask) if not is_added]
    if not own:
        return tuple(probe.ids), ()
    return tuple(probe.ids[: own[0]]), tuple(probe.ids[own[-1] + 1 :])


def _content(token: str | _Token) -> str:
    return token if isinstance(token, str) else token.content
