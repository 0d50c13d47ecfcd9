"""What a caller can ask of an export. This module does not import JAX."""

from dataclasses import dataclass
from typing import Literal

from quillax.config import InferencePrecision
from quillax.config.settings import Settings, setting
from quillax.errors import InputError


@dataclass(frozen=True)
class ExportOptions(Settings):
    """What to write."""

    format: Literal["hf", "gguf"] = setting("hf", "For transformers, or for llama.cpp.")
    precision: InferencePrecision = setting("float32", "Type of the weights. int8 is GGUF's Q8_0.")

    def validate(self) -> None:
        if (self.format, self.precision) == ("hf", "int8"):
            raise InputError("Stock transformers has no int8. Use --format gguf, or bfloat16.")
