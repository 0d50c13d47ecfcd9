"""Results on stdout, for people or as JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from quillax.cli.flags import Flags


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """A column for each key. Control characters are escaped."""
    keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    lines = [[escaped(key) for key in keys]]
    for row in rows:
        lines.append(["" if row[key] is None else escaped(_readable(row[key])) for key in keys])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(n) for cell, n in zip(line, widths, strict=True)).rstrip())


def print_tokens(rows: Sequence[Mapping[str, Any]]) -> None:
    """Each row's text is quoted, so that spaces show, and last, as characters differ in width."""
    shown = [{k: v for k, v in row.items() if k != "text"} for row in rows]
    for cells, row in zip(shown, rows, strict=True):
        cells.update(token_id=str(row["token_id"]), text=f'"{row["text"]}"')
    print_table(shown)


def escaped(text: str) -> str:
    """With backslash escapes for newlines, and for anything else that could control a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_json(result: Any) -> None:
    print(msgspec.json.encode(result).decode(), flush=True)


def print_result(flags: Flags, result: Any) -> None:
    """As JSON, or as a line for each field."""
    if flags.json:
        print_json(result)
        return
    fields = {key: value for key, value in msgspec.to_builtins(result).items() if value is not None}
    width = max(map(len, fields))
    for key, value in fields.items():
        print(f"{key:{width}}  {_readable(value)}")


def _readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= value < 1e12 else f"{value:.5g}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_readable, value))}]"
    if isinstance(value, dict):
        return ", ".join(f"{key} {_readable(each)}" for key, each in value.items())
    return f"{value:,}" if type(value) is int else str(value)
