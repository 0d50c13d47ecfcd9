"""metrics.jsonl: a row for each logged step, each step once."""

from typing import Any

import msgspec
from upath import UPath

from quillax.files import atomic_writer, writing

Row = dict[str, Any]


class MetricsLog:
    def __init__(self, path: UPath, resumed_at: int) -> None:
        """Drop the rows that a resumed run will write again, and any that a kill cut short."""
        self.path = path
        self.last: Row = {}
        with writing(path), atomic_writer(path) as kept:
            for line in path.read_bytes().splitlines() if path.exists() else []:
                try:
                    row = msgspec.json.decode(line, type=Row)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    continue
                if row.get("step", 0) <= resumed_at:
                    kept.write(line + b"\n")
                    self.last = row

    def write(self, row: Row) -> None:
        """A value that is not finite is written as null, since JSON has no such numbers."""
        self.last = row
        with writing(self.path), self.path.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")
