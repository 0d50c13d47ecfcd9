"""The settings of a run's data."""

from dataclasses import dataclass
from typing import Literal

from quillax.config.settings import (
    Positive,
    ProperFraction,
    Settings,
    setting,
)
from quillax.errors import InputError


@dataclass(frozen=True)
class DataConfig(Settings):
    """What to read, and how it becomes tokens."""

    PREFIX = "data."
    LOCATIONS = "paths", "targets", "validation", "validation_targets"

    paths: tuple[str, ...] = setting((), "Files, folders, globs, URLs or prepared folders.")
    targets: tuple[str, ...] = setting(
        (), "For an encoder-decoder: a file for each path, with the target of each of its lines."
    )
    weights: tuple[Positive, ...] = setting(
        (), "Each path's share of the training tokens. By default the paths are one corpus."
    )
    tokenizer: str | None = setting(
        None,
        "bytes, a tiktoken name, a trained tokenizer's file, a prepared folder, or a model. "
        "By default the prepared data's, or else bytes.",
    )
    text_key: str = setting("text", "The field of a record, or the column, that holds the text.")
    encoding: str = setting("utf-8", "Encoding of files that have no byte-order mark.")
    validation: ProperFraction | str | None = setting(
        None, "A fraction to hold out, or a path. By default 5%, and at most 262,144 tokens."
    )
    validation_targets: str | None = setting(None, "The targets of the validation file's lines.")
    isolate_documents: bool = setting(False, "Stop attention at document borders in training.")
    default_tokenizer: str | None = setting(
        None,
        "The tokenizer if neither data.tokenizer, prepared data nor a starting model gives one. "
        "Presets set it.",
    )
    special_tokens: Literal["parse", "text"] | None = setting(
        None,
        "Whether a document that spells a special token gets that token, or stays text. By default "
        "it stays text, but one that looks like a rendered chat is refused.",
    )

    @property
    def shares(self) -> list[float]:
        """Each source's share of the tokens."""
        return [weight / sum(self.weights) for weight in self.weights] or [1.0]

    @property
    def tokenizer_name(self) -> str:
        """The tokenizer for text, when no prepared data or model brings its own."""
        return self.tokenizer or self.default_tokenizer or "bytes"

    def locations(self, key: str) -> list[str]:
        """What one of the `LOCATIONS` names. A fraction names nothing."""
        value = getattr(self, key)
        if isinstance(value, str):
            return [value]
        return list(value) if isinstance(value, tuple) else []

    def validate(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError, ValueError:
            raise InputError(
                f"data.encoding cannot be {self.encoding!r}. Use a name such as gbk or cp1252."
            ) from None
        if self.targets and len(self.targets) != len(self.paths):
            raise InputError(
                f"data.targets has {len(self.targets)} files for {len(self.paths)} paths. "
                "Give one for each."
            )
        if self.validation_targets and not isinstance(self.validation, str):
            raise InputError("data.validation-targets needs its sources, in data.validation.")
        if self.weights and self.paths and len(self.weights) != len(self.paths):
            raise InputError(
                f"data.weights has {len(self.weights)} values for {len(self.paths)} paths. "
                "Give one for each path, and quote globs so that each stays one path."
            )
