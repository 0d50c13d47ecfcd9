"""The data that a run's record names. This module does not import JAX.

Anyone may have written the record. So it never causes a request to the web, and files are used only
if their tokens have its fingerprint, which a stranger cannot know for private ones. When a run
resumes, they are not even opened unless the user has named them.
"""

import contextlib
import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from quillax.common.files import PathLike, as_path, cache_folder, is_web, shown
from quillax.config import DataConfig
from quillax.data.corpus import Corpus
from quillax.data.packed_corpus import open_data
from quillax.data.reading.sources import following_rules
from quillax.errors import InputError
from quillax.saved.run_folder import Run, RunFolder


def recorded_corpus(run: Run, **moved: Any) -> Corpus:
    """What the run was trained on. `moved` are data settings that say where that is now."""
    config = run.config.updated({"data": moved})
    taken_from_record(config.data, typed=moved)
    with following_rules(run.history.data_rules):
        corpus = open_data(config, run.tokenizer)
    if corpus.fingerprint != run.history.data_fingerprint:
        raise InputError(
            "The run was trained on other data than is there now. Name the data with --data, and "
            "any validation file with --data.validation."
        )
    corpus.check_digests(run.history.data_digests)
    return corpus


def taken_from_record(config: DataConfig, typed: Collection[str]) -> list[str]:
    """The locations that the user did not give, if none of them is on the web."""
    taken = []
    for key in sorted(set(DataConfig.LOCATIONS) - set(typed)):
        for location in config.locations(key):
            if is_web(location):
                raise InputError(
                    f"The run's record names {location}, and only addresses that you give are "
                    f"fetched. Give --data.{key.replace('_', '-')}."
                )
            taken.append(location)
    return taken


def remember_named(run_dir: PathLike, config: DataConfig) -> None:
    """Note, outside the folder, what the user gave this run, so that it can outlive its parent."""
    with contextlib.suppress(OSError):  # Without the note, the user is asked.
        note = _note(run_dir, _locations(config))
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def check_named(taken: Collection[str], run_dir: PathLike, parent: PathLike) -> None:
    """Refuse locations that have only the word of the record in `run_dir`."""
    recorded = _locations(RunFolder(run_dir).settings()[0].data)
    if not taken or _note(run_dir, recorded).exists():
        return
    inherited: list[str] = []
    if os.path.realpath(str(as_path(parent))) != os.path.realpath(str(as_path(run_dir))):
        with contextlib.suppress(InputError):  # The parent may be gone, or not be a run.
            inherited = _locations(RunFolder(parent).settings()[0].data)
    for location in taken:
        if shown(as_path(location)) not in inherited:
            raise InputError(
                f"The record in {run_dir} names {location}, and only data that you name is read. "
                "Give --data, and any validation file with --data.validation."
            )


def _locations(config: DataConfig) -> list[str]:
    return [shown(as_path(each)) for key in DataConfig.LOCATIONS for each in config.locations(key)]


def _note(run_dir: PathLike, locations: list[str]) -> Path:
    digest = hashlib.sha256(ascii([str(as_path(run_dir)), locations]).encode()).hexdigest()
    return cache_folder() / "named-data" / digest[:32]
