"""Files of prompts in and of completions out, in constant memory."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from quillax.common.files import PathLike, as_path, is_local, shown, writing
from quillax.common.text import described, read_records
from quillax.errors import InputError


def read_prompts(path: PathLike) -> Iterator[tuple[str, Any]]:
    """Each prompt's file and line, for error messages, and its text or its conversation.

    A record has a "prompt", a chat's "messages", or a "source" and "target", of which only the
    source is used.
    """
    place = None
    for place, record in read_records(path):
        if isinstance(record, dict) and isinstance(record.get("prompt"), str):
            yield place, record["prompt"]
        elif (
            isinstance(record, dict)
            and "target" in record
            and isinstance(record.get("source"), str)
        ):
            yield place, record["source"]
        elif isinstance(record, dict) and "prompt" not in record and "messages" in record:
            yield place, record["messages"]
        else:
            raise InputError(
                f'{place}: expected {{"prompt": "text"}}, but found {described(record)}.'
            )
    if place is None:
        raise InputError(f'{shown(path)} is empty. Give one {{"prompt": "some text"}} a line.')


def can_be_read_twice(path: PathLike) -> bool:
    """False for a pipe or a device. A missing file is left for the reader to report."""
    where = as_path(path)
    return not is_local(where) or os.path.isfile(where.path) or not os.path.exists(where.path)


@contextlib.contextmanager
def resumed_output(path: PathLike, identity: str) -> Iterator[tuple[IO[bytes], int]]:
    """The file, open after its last whole line, and how many lines it has.

    A hidden file beside it records the `identity` of the work, so that no other can add to it.
    """
    if not is_local(as_path(path)):
        raise InputError("The output is appended to, so it must be on a local disk.")
    target = Path(as_path(path).path)
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()
    sidecar = target.with_name(f".{target.name}.job")
    with contextlib.ExitStack() as stack:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(f"{sidecar}.lock", blocking=False))
            except filelock.Timeout:
                raise InputError(f"Another job is writing {target}.") from None
            is_new = not target.exists() or (target.is_file() and not target.stat().st_size)
            if not is_new and not (sidecar.exists() and sidecar.read_bytes() == digest.encode()):
                raise InputError(
                    f"{target} holds something other than the results of these prompts, settings "
                    "and model. Delete it, or name another file."
                )
            if is_new:
                sidecar.write_text(digest)
            file = stack.enter_context(target.open("ab"))
            lines = size = 0
            with target.open("rb") as earlier:
                for line in earlier:
                    if line.endswith(b"\n"):
                        lines, size = lines + 1, size + len(line)
            file.truncate(size)
        yield file, lines
