"""How a dataclass field becomes a setting: declared once, then checked, named and described."""

import contextlib
import dataclasses
import os
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from msgspec import Meta
from upath import UPath

from quillax.errors import InputError, suggest

Count = Annotated[int, Meta(ge=1, le=2**62)]
Size = Annotated[int, Meta(ge=1, le=2**24)]
Natural = Annotated[int, Meta(ge=0)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
ProperFraction = Annotated[float, Meta(ge=0, lt=1)]


def setting(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"description": description})


class Setting(NamedTuple):
    name: str
    kind: Any
    """Its annotation, with any bounds."""
    default: Any
    description: str

    @property
    def key(self) -> str:
        return self.name.replace("_", "-")

    @property
    def choices(self) -> list[str]:
        literals = [part for part in _nested_types(self.kind) if typing.get_origin(part) is Literal]
        return [choice for literal in literals for choice in typing.get_args(literal)]

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.kind) is tuple

    def check(self, value: Any, prefix: str = "") -> Any:
        """The value as this setting's type, from a flag's text, TOML or Python."""
        if self.is_list:
            items = value if isinstance(value, list | tuple) else [value]
            item = self._replace(kind=typing.get_args(self.kind)[0])
            return tuple(item.check(each, prefix) for each in items)
        plain = value.item() if hasattr(value, "dtype") else value
        if isinstance(plain, os.PathLike | UPath):
            plain = str(plain)
        elif isinstance(plain, str) and {int, float} & set(_nested_types(self.kind)):
            plain = _number(plain)
        try:
            return msgspec.convert(plain, self.kind, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            advice = suggest(str(value), self.choices) if self.choices else f"{error}."
            raise InputError(f"{prefix}{self.key} cannot be {value!r:.80}. {advice}") from None


class Settings:
    """Base of frozen dataclasses whose fields are checked however they were made."""

    PREFIX = ""

    def __post_init__(self) -> None:
        for each in settings_of(type(self)):
            value = getattr(self, each.name)
            if value is not each.default:
                object.__setattr__(self, each.name, each.check(value, self.PREFIX))
        self.validate()

    def validate(self) -> None:
        """Check rules that involve more than one field."""

    @classmethod
    def from_keys(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but an unknown key gets a suggestion."""
        known = {each.name: cls.PREFIX + each.key for each in settings_of(cls)}
        if unknown := [name for name in values if name not in known]:
            key = cls.PREFIX + unknown[0].replace("_", "-")
            raise InputError(f"Unknown setting {key}. {suggest(key, known.values())}")
        return cls(**values)


def settings_of(section: Any) -> list[Setting]:
    return [
        Setting(field.name, field.type, field.default, field.metadata["description"])
        for field in dataclasses.fields(section)
    ]


def _nested_types(kind: Any) -> Iterator[Any]:
    """An annotation and all that it is built from: `int | None` gives itself, `int` and `None`."""
    yield kind
    for argument in typing.get_args(kind):
        yield from _nested_types(argument)


def _number(text: str) -> int | float | str:
    for parse in (int, float):
        with contextlib.suppress(ValueError):
            return parse(text)
    return text
