"""The rows of CSV and TSV files, as people and spreadsheets save them.

The standard parser is used because pyarrow's accepts a quote that never closes, and so a file that
was cut short, and tells no line numbers.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from quillax.common.console import log
from quillax.common.text import MAX_RECORD_CHARACTERS
from quillax.errors import InputError

DELIMITERS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 30
_LOOKAHEAD_CHARACTERS = 2**20
# A table of one column has no delimiter: its commas are text.
_NO_DELIMITER = "\ud800"
_LINE_END = re.compile(r"\r\n|\r|\n")
_NUMBER = re.compile(r"\s*[\d.,-]+\s*")

Row = tuple[int, list[str]]
"""The line on which a row begins, and its cells."""


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    has_spaces: bool
    """Whether a space follows each delimiter."""


class Table:
    """The header is the first row that has a `wanted` column, or else the first row of all."""

    def __init__(self, chunks: Iterator[str], name: str, wanted: Collection[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        self.name, lines = name, _lines(chunks, name)
        top = list(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1))
        self._header = _find_header(top, wanted)
        self._lines = itertools.chain(top[self._header.line :], lines)
        self.columns = _column_names(self._header.cells, wanted)
        """In lower case, unless one is wanted in another. A column with no name has ''."""

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row that is not blank, with the line on which it begins."""
        named = [column for column in self.columns if column]
        if twice := [column for column in named if named.count(column) > 1]:
            raise InputError(f"{self.name} has two columns named {twice[0]!r}. Rename one.")
        width = len(self.columns)
        fewest = max((n for n, column in enumerate(self.columns, 1) if column), default=0)
        for line, cells in self._without_totals(self._cells()):
            if self._repeats_header(cells):
                continue
            if len(cells) < fewest or _count_filled(cells[width:]):
                raise InputError(
                    f"{self.name}, line {line}: {len(cells):,} cells, but the header has "
                    f"{width:,}. The row is cut short, or text with a {self._header.delimiter!r} "
                    "or a line break in it is not in quotes."
                )
            yield line, {key: cell for key, cell in zip(self.columns, cells, strict=False) if key}

    def _without_totals(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The rows that are not blank, less a spreadsheet's row of totals at the end."""
        last = None
        for row in rows:
            if _count_filled(row[1]):
                if last:
                    yield last
                last = row
        if last and _is_totals(last[1]):
            log.info(f"{self.name}, line {last[0]}: left out a row of totals.")
        elif last:
            yield last

    def _repeats_header(self, cells: list[str]) -> bool:
        """As it does in files that were joined with `cat`."""
        first, *rest = self._header.cells
        return bool(rest) and cells[1:] == rest and cells[0].lstrip("\ufeff").strip('"') == first

    def _cells(self) -> Iterator[Row]:
        header, lines = self._header, self._lines
        number = header.line + 1
        if header.delimiter == "\t":
            # Some programs quote a TSV's cells, and others write a quote as any other character.
            # The two agree until a cell begins with one.
            is_quoted = True
            for line in lines:
                if line.startswith('"') or '\t"' in line:
                    ahead = _take([line], lines)
                    is_quoted = _is_quoted(ahead, len(header.cells))
                    lines = itertools.chain(ahead, lines)
                    break
                yield number, line.rstrip("\r\n").split("\t")
                number += 1
            if not is_quoted:
                yield from enumerate((line.rstrip("\r\n").split("\t") for line in lines), number)
                return
        yield from self._quoted_cells(lines, number)

    def _quoted_cells(self, lines: Iterator[str], number: int) -> Iterator[Row]:
        header, row_lines = self._header, []

        def remembered() -> Iterator[str]:
            for line in lines:
                row_lines.append(line)
                yield line

        reader = csv.reader(
            remembered(),
            delimiter=header.delimiter,
            skipinitialspace=header.has_spaces,
            strict=True,
        )
        try:
            for cells in reader:
                if len(row_lines) > 1:
                    cells = _with_plain_breaks(cells, row_lines)
                yield number, cells
                number += len(row_lines)
                row_lines.clear()
        except csv.Error as error:
            cause = str(error).replace(f"'{_NO_DELIMITER}'", "a line end")
            raise InputError(
                f"{self.name}, line {number}: malformed or truncated table ({cause}). A cell that "
                "begins with a quote must end with one, and have those inside it doubled."
            ) from None


def begins_with_header(text: str, column: str, delimiters: str) -> bool:
    """Whether a file that is not named as a table looks like one that has this column."""
    first = _LINE_END.split(text[:10_000], maxsplit=1)[0]
    rows = (_split(first, delimiter) for delimiter in delimiters)
    return any(
        len(cells) > 1
        and all(re.fullmatch(r"[\w.-]*( [\w.-]+)?", cell) for cell in cells)
        and _has_column(cells, [column])
        for cells in rows
    )


def _lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Lines with their ends, which are LF, CRLF or CR."""
    held: list[str] = []
    for chunk in chunks:
        held.append(chunk)
        if "\n" in chunk or "\r" in chunk:
            *lines, last = io.StringIO("".join(held), newline="")
            yield from lines
            held = [last]
        elif sum(map(len, held)) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{name}: a line is longer than {MAX_RECORD_CHARACTERS:,} characters.")
    yield from io.StringIO("".join(held), newline="")


def _find_header(lines: list[str], wanted: Collection[str]) -> Header:
    headers = [_header_below_titles(lines, delimiter, wanted) for delimiter in DELIMITERS]
    if not any(headers):
        number, first = next(
            ((n, line) for n, line in enumerate(lines, 1) if line.strip()), (0, "")
        )
        headers = [_as_header(number, first, delimiter) for delimiter in DELIMITERS]
    header = max(filter(None, headers), key=lambda each: (len(each.cells), -each.line))
    return header if len(header.cells) > 1 else header._replace(delimiter=_NO_DELIMITER)


def _header_below_titles(
    lines: list[str], delimiter: str, wanted: Collection[str]
) -> Header | None:
    """Only what is plainly no table may be above it, or a row of data could pass for the header."""
    widest_above = 0
    for number, line in enumerate(lines, 1):
        header = _as_header(number, line, delimiter)
        filled = _count_filled(header.cells)
        is_all_names = not any(_NUMBER.fullmatch(cell) for cell in header.cells)
        if _has_column(header.cells, wanted) and (
            widest_above == 0 or (filled > widest_above and is_all_names)
        ):
            return header
        if filled == 0 and widest_above == 1:  # A title, then a blank row.
            widest_above = 0
        elif not line.lstrip('"').startswith(("#", "sep=")):
            widest_above = max(widest_above, filled)
    return None


def _as_header(number: int, line: str, delimiter: str) -> Header:
    later = _split(line, delimiter)[1:]
    has_spaces = delimiter != "\t" and bool(later) and all(cell[:1] == " " for cell in later)
    return Header(number, delimiter, _split(line, delimiter, has_spaces), has_spaces)


def _split(line: str, delimiter: str, has_spaces: bool = False) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=has_spaces))


def _has_column(cells: list[str], wanted: Collection[str]) -> bool:
    return not {cell.strip().lower() for cell in cells}.isdisjoint(map(str.lower, wanted))


def _column_names(cells: list[str], wanted: Collection[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    lowered = [name.lower() for name in names]
    spellings = {name.lower(): name for name in wanted}
    return [
        name if lowered.count(lower) > 1 else spellings.get(lower, lower)
        for name, lower in zip(names, lowered, strict=True)
    ]


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())


def _is_totals(cells: list[str]) -> bool:
    label, *others = filter(str.strip, cells)
    is_labelled = label.strip(" :").lower() in ("total", "totals", "grand total")
    return is_labelled and bool(others) and all(map(_NUMBER.fullmatch, others))


def _take(taken: list[str], lines: Iterator[str]) -> list[str]:
    """`taken`, and enough of the lines after it to judge them by."""
    size = 0
    for line in lines:
        taken.append(line)
        if (size := size + len(line)) > _LOOKAHEAD_CHARACTERS:
            break
    return taken


def _is_quoted(lines: list[str], width: int) -> bool:
    """Whether these lines of a TSV use quoting. They do unless each is a row, and quoting fails.

    The last line may be part of a row, since the file or the look ahead may have been cut there.
    """
    if any(line.strip() and line.count("\t") != width - 1 for line in lines[:-1]):
        return True
    reader, parsed = csv.reader(lines, delimiter="\t", strict=True), 0
    has_joined_lines = False
    try:
        for _ in reader:
            has_joined_lines |= reader.line_num > parsed + 1
            parsed = reader.line_num
    except csv.Error as error:
        is_quote_open = "end of data" in str(error)
        swallowed_rows = width > 1 and any("\t" in line for line in lines[parsed + 1 :])
        return is_quote_open and not swallowed_rows
    # Two stray quotes can pair up. An id at the start of every line shows that they have.
    are_numbered = all(_NUMBER.fullmatch(line.partition("\t")[0]) for line in lines)
    return not (has_joined_lines and are_numbered)


def _with_plain_breaks(cells: list[str], row_lines: list[str]) -> list[str]:
    """Where a row's lines all end alike, that is the file's line end, and so stands for LF."""
    ends = {line[len(line.rstrip("\r\n")) :] for line in row_lines} - {""}
    if len(ends) > 1:
        return cells
    return [_LINE_END.sub("\n", cell) for cell in cells]
