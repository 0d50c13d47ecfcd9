"""Telling a damaged checkpoint from one that merely could not be read this time."""

import json
import re

from upath import UPath

from quillax.common.files import is_local
from quillax.saved.checkpoint_record import CheckpointRecord, describe_files, file_sizes

# How TensorStore says that a file is absent, or shorter than its index says.
_INCOMPLETE = re.compile(r"NOT_FOUND|OUT_OF_RANGE|FAILED_PRECONDITION.*Not enough data")


def altered_file(folder: UPath, record: CheckpointRecord) -> str | None:
    """How the files differ from the record's list, if they do."""
    found = describe_files(folder)
    for name, saved in record.files.items():
        if name not in found and not (folder / name).exists():  # It may lie behind a link.
            return f"{name} is missing"
        if found.get(name, saved) != saved:
            return f"{name} has changed since it was saved"
    return None


def proves_damage(error: Exception, folder: UPath, record: CheckpointRecord) -> bool:
    """Whether this failure to restore lies in the files' content."""
    root = _root(error)
    if re.search(r"OS error (?!2\b)", str(root)):  # 2 is ENOENT.
        return False
    if isinstance(root, json.JSONDecodeError | UnicodeDecodeError):
        return True
    if str(root).startswith("DATA_LOSS"):  # TensorStore's own checksum of its index.
        return True
    if record.files:  # The list says whether anything is really missing.
        return False
    # Orbax also calls a file missing if it may not be opened. In that case this raises.
    for name in file_sizes(folder) if is_local(folder) else ():
        (folder / name).open("rb").close()
    return isinstance(root, FileNotFoundError) or bool(_INCOMPLETE.match(str(root)))


def cause(error: BaseException) -> str:
    """TensorStore's messages quote long paths, and end in pages of bracketed detail."""
    root = _root(error)
    text = re.sub(r'"/[^"]*/([^"/]+/?)"', r'"\1"', str(root) or type(root).__name__)
    return re.split(r" \[(?!OS error)|\n", text)[0][:600]


def _root(error: BaseException) -> BaseException:
    while error.__cause__:  # Orbax wraps an error in one that says less.
        error = error.__cause__
    return error
