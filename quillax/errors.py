"""Failures that users can act on. The command line prints them without a traceback."""

import difflib
import re
from collections.abc import Iterable


class QuillaxError(Exception):
    """An expected failure, whose message names the cause."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class InputError(QuillaxError, ValueError):
    """A file, setting or argument cannot be used."""

    exit_status = 2


class DivergedError(QuillaxError):
    """Training lost its way and did not come back."""

    exit_status = 3


class Stopped(KeyboardInterrupt):
    """A signal ended the work. Training raises this after saving."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number, self.exit_status = signal_number, 128 + signal_number


def without_secrets(text: str) -> str:
    """The text, less any password or signature in its addresses."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(https?://[^\s?]*)\?\S*[^\s:,.']", r"\1", text)


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(
        f"{what} needs an extra. In the Quillax checkout, run: pip install '.[{extra}]'"
    )


def is_out_of_memory(error: Exception) -> bool:
    # A full disk is also RESOURCE_EXHAUSTED, but comes from TensorStore as a ValueError.
    from_xla = isinstance(error, RuntimeError) and (
        "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    )
    return from_xla or isinstance(error, MemoryError)


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    choices = list(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return otherwise or f"Choose from {', '.join(choices)}."
