"""CSV as spreadsheets save it, and CSV that is safe to open in one."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from quillax.common.files import PathLike, shown
from quillax.common.text import read_text
from quillax.errors import InputError

MAX_CHARACTERS = 2**24
TITLE_ROWS = 20

# Blanks and apostrophes that group digits, as Latin-1 reads them from UTF-8 or from itself.
_GROUPING = re.compile("\xe2\x80[\xaf\x99]|\xc2?\xa0|[ '\x92\u2019\u202f]")


def read_columns(path: PathLike, names: Sequence[str]) -> np.ndarray:
    """These columns, of positive numbers, as [columns, rows]. The last must have decimals."""
    # Only ASCII matters here, so any encoding that extends it will do.
    name, text = shown(path), read_text(path, MAX_CHARACTERS, "latin-1")
    try:
        rows = _rows(text, names, name)
    except csv.Error as error:
        raise InputError(f"{name} is not valid CSV: {error}.") from None
    mark = "," if any("," in cells[-1] for _, cells in rows) else "."
    table = np.empty((len(names), len(rows)))
    for row, (line, cells) in enumerate(rows):
        for column, key in enumerate(names):
            table[column, row] = _number(cells[column], mark, f"{name}, line {line}: {key}")
    return table


def _rows(text: str, names: Sequence[str], name: str) -> list[tuple[int, list[str]]]:
    """Each row's line number and named cells. Titles may come before the header."""
    for delimiter in ",;\t":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        for candidate in itertools.islice(reader, TITLE_ROWS):
            header = [cell.strip().lower() for cell in candidate]
            if not set(names) <= set(header):
                continue
            if twice := [each for each in names if header.count(each) > 1]:
                raise InputError(f"{name} has two columns named {twice[0]}.")
            columns, rows = [header.index(each) for each in names], []
            for row in reader:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise InputError(
                        f"{name}, line {reader.line_num}: more cells than the header has. Put "
                        f"numbers that have a {delimiter!r} in quotes."
                    )
                if any(cell.strip() for cell in row):
                    cells = [row[column] if column < len(row) else "" for column in columns]
                    rows.append((reader.line_num, cells))
            return rows
    first = "".join(text.lstrip().splitlines()[:1])
    raise InputError(f"{name} needs the columns {', '.join(names)}, but begins {first!r:.200}.")


def _number(cell: str, mark: str, place: str) -> float:
    """`mark` is the file's decimal mark. The other one can only separate thousands."""
    text, other = _GROUPING.sub("", cell.strip()), "," if mark == "." else "."
    if re.fullmatch(rf"[1-9]\d{{0,2}}(\{other}\d{{3}})+(\{mark}\d*)?", text):
        text = text.replace(other, "")
    elif other == "." and "," not in text:
        mark = other  # As in 1.5e9, which cannot be thousands.
    is_plain = re.fullmatch(rf"\+?(\d+\{mark}?\d*|\{mark}\d+)([eE][+-]?\d+)?", text)
    if not (is_plain and 0 < (value := float(text.replace(mark, "."))) < math.inf):
        raise InputError(
            f"{place} is {cell!r:.40}, not a positive number. Mend or delete that row."
        )
    return value


def as_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def safe(value: Any) -> Any:
        value = " ".join(map(str, value)) if isinstance(value, tuple) else value
        is_formula = isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value)
        return f"'{value}" if is_formula else value

    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(row.keys())
        writer.writerow(map(safe, row.values()))
    return out.getvalue()
