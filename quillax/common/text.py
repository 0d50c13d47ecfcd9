"""Text and JSON records from files as people save them, a piece at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import webencodings

from quillax.common.files import PathLike, as_path, open_stream, reading, shown
from quillax.errors import InputError

MAX_RECORD_CHARACTERS = 2**27
MAX_NESTING = 200
_READ_BYTES = 2**20
# Files that were joined with `cat` keep their byte-order marks.
_BLANKS = re.compile(r"[ \t\r\n\ufeff]*")


def decode(file: IO[bytes], name: str, encoding: str = "utf-8", remedy: str = "") -> Iterator[str]:
    """The file's text in chunks. A byte-order mark overrides `encoding`."""
    remedy = remedy or "Save it as UTF-8."
    consumed = 0

    def blocks() -> Iterator[bytes]:
        nonlocal consumed
        while block := file.read(_READ_BYTES):
            consumed += len(block)
            yield block

    try:
        fallback = webencodings.Encoding(encoding, codecs.lookup(encoding))
        chunks, _ = webencodings.iter_decode(blocks(), fallback, errors="strict")
        first = next(chunks, "")
        if "\0" in first[:2]:
            raise InputError(f"{name} is binary, or UTF-16 with no byte-order mark. {remedy}")
        yield first
        yield from chunks
    except UnicodeDecodeError as error:
        offset = consumed - len(error.object) + error.start
        raise InputError(
            f"{name} is not valid {error.encoding} at byte offset {offset}. {remedy}"
        ) from None


def read_text(path: PathLike, limit: int, encoding: str = "utf-8") -> str:
    """A whole file of at most `limit` characters."""
    name, chunks, size = shown(path), [], 0
    with reading(name), open_stream(str(as_path(path))) as file:
        for chunk in decode(file, name, encoding):
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                raise InputError(f"{name} is longer than {limit:,} characters.")
    return "".join(chunks)


def read_records(path: PathLike) -> Iterator[tuple[str, Any]]:
    """Each record of a JSON file, after its file and line for error messages."""
    name = shown(path)
    with reading(name), open_stream(str(as_path(path))) as file:
        for line, record in json_records(decode(file, name), name):
            yield f"{name}, line {line}", record


def described(record: Any) -> str:
    """What was found where a record of some layout was expected."""
    if not isinstance(record, dict):
        return "no object"
    return f"the fields {list(record)}"[:200]


def json_records(chunks: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON Lines file, or each item of a JSON array, with its line number."""
    cursor = _JsonCursor(chunks, name)
    if not cursor.take("["):
        while cursor.peek():
            yield cursor.line, cursor.value()
        return
    more = not cursor.take("]")
    while more:
        cursor.peek()
        yield cursor.line, cursor.value()
        more = cursor.take(",")
        if not more and not cursor.take("]"):
            raise cursor.error("expected ',' or ']'; the array is malformed or cut short")
    if cursor.peek():
        raise cursor.error("text follows the end of the array; records must be JSON objects")


class _JsonCursor:
    """Feeds `json`, which cannot stream, one value's worth of text at a time."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.chunks, self.name = chunks, name
        self.text, self.at, self.line = "", 0, 1
        self.parse = json.JSONDecoder().raw_decode

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.name}, line {self.line}: {cause}.")

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            blanks = _BLANKS.match(self.text, self.at)
            self._advance(blanks.end() if blanks else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        if found:
            self.at += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self.parse(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                # No literal or escape is longer than this, so an earlier error is for good.
                cut_short = len(self.text) - error.pos < 16 or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self.error(f"malformed or truncated JSON ({cause})") from None
            except RecursionError:
                raise self.error(f"nested more than {MAX_NESTING} levels deep") from None
            except ValueError:
                raise self.error("a number has thousands of digits") from None
        if _is_too_deep(value):
            raise self.error(f"nested more than {MAX_NESTING} levels deep")
        self._advance(end)
        return value

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a long record is parsed in linear time."""
        pieces = [self.text[self.at :]]
        size = held = len(pieces[0])
        if held > MAX_RECORD_CHARACTERS:
            raise self.error(f"a record is longer than {MAX_RECORD_CHARACTERS:,} characters")
        for chunk in self.chunks:
            pieces.append(chunk)
            size += len(chunk)
            if size > min(2 * held, MAX_RECORD_CHARACTERS):
                break
        self.text, self.at = "".join(pieces), 0
        return size > held


def _is_too_deep(value: Any) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True
