"""The values of a record's fields, as tables and data frames save them."""

import ast
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from quillax.common.console import log
from quillax.errors import InputError

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKEN = re.compile(rf"{_STRING}|array\(|,\s*dtype=[^)]*\)|[\w.+-]+|\S", re.DOTALL)
_TOKEN_FORMS = {"array(": "(", "nan": "None"}
_MAX_NAMES_SHOWN = 30


class UnreadFields:
    """The names of fields that had no effect. Each is reported once."""

    def __init__(self) -> None:
        self._new: dict[str, None] = {}
        self._reported: set[str] = set()

    def add(self, names: Iterable[str]) -> None:
        self._new |= {name: None for name in names if name not in self._reported}

    def report(self, source: str) -> None:
        if self._new:
            names = [f"{name!r:.40}" for name in self._new]
            if (more := len(names) - _MAX_NAMES_SHOWN) > 0:
                names[_MAX_NAMES_SHOWN:] = [f"and {more:,} more"]
            log.warning(f"{source}: these fields are not read: {', '.join(names)}.")
            self._reported.update(self._new)
            self._new = {}


def is_blank(value: Any) -> bool:
    """Whether a field holds nothing. pandas writes NaN for that, and a spreadsheet no text."""
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, str | list | dict):
        return not value
    return value is None


def as_text(value: Any) -> Any:
    """A number as its digits, since tables turn a text such as 42 into one. Else unchanged."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return str(value) if is_number and not is_blank(value) else value


def as_flag(value: Any, name: str) -> bool:
    """True or false, from those words in any case, or from 1 or 0."""
    flag = _FLAGS.get(str(value).strip().lower())
    if flag is None:
        raise InputError(f"{name} is {value!r:.40}, and only true or false (1 or 0) can be read.")
    return flag


def as_nested(value: Any, name: str) -> Any:
    """The list or object that a cell spells, as JSON or as Python and NumPy print it."""
    if not isinstance(value, str):
        return value
    try:
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            return ast.literal_eval(_as_python(value))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        raise InputError(
            f"{name} is neither JSON nor a Python literal, or was cut short: {value!r:.60}."
        ) from None


def _as_python(printed: str) -> str:
    """Undo what NumPy prints, and so pandas and `datasets`: `array(...)`, and no commas."""
    tokens, follows_value = [], False
    for token in _TOKEN.findall(printed):
        token = ")" if token[0] == "," and "dtype" in token else _TOKEN_FORMS.get(token, token)
        if follows_value and token not in ("]", "}", ")", ",", ":"):
            tokens.append(",")
        tokens.append(token)
        follows_value = token not in ("[", "{", "(", ",", ":")
    return " ".join(tokens)
