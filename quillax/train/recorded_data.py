"""The data that a run's record names. This module does not import JAX.

The record is untrusted, since a run folder may come from anyone. So a URL in it is never fetched,
and a file in it is used only if its tokens match the recorded fingerprint, which an attacker cannot
know for a private file. When a run resumes, a file is not even opened unless the user has named it.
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
    recorded_only_locations(config.data, user_keys=moved)
    with following_rules(run.history.data_rules):
        corpus = open_data(config, run.tokenizer)
    if corpus.fingerprint != run.history.data_fingerprint:
        raise InputError(
            "The run was trained on other data than is there now. Name the data with --data, and "
            "any validation file with --data.validation."
        )
    corpus.check_digests(run.history.data_digests)
    return corpus


def recorded_only_locations(config: DataConfig, user_keys: Collection[str]) -> list[str]:
    """The locations that the user did not give. Raises if one of them is on the web."""
    recorded_only = []
    for key in sorted(set(DataConfig.LOCATIONS) - set(user_keys)):
        for location in config.locations(key):
            if is_web(location):
                raise InputError(
                    f"The run's record names {location}, and only addresses that you give are "
                    f"fetched. Give --data.{key.replace('_', '-')}."
                )
            recorded_only.append(location)
    return recorded_only


def remember_user_data(run_dir: PathLike, config: DataConfig) -> None:
    """Mark in the cache that the user chose this data, so the run can resume without its parent."""
    with contextlib.suppress(OSError):  # Without the marker, the user is asked.
        marker = _marker_path(run_dir, _locations(config))
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def check_user_gave(recorded_only: Collection[str], run_dir: PathLike, parent: PathLike) -> None:
    """Refuse a recorded location, unless the user once gave it or the parent records it too."""
    recorded = _locations(RunFolder(run_dir).settings().config.data)
    if not recorded_only or _marker_path(run_dir, recorded).exists():
        return
    inherited: list[str] = []
    if os.path.realpath(str(as_path(parent))) != os.path.realpath(str(as_path(run_dir))):
        with contextlib.suppress(InputError):  # The parent may be gone, or not be a run.
            inherited = _locations(RunFolder(parent).settings().config.data)
    for location in recorded_only:
        if shown(as_path(location)) not in inherited:
            raise InputError(
                f"The record in {run_dir} names {location}, and only data that you name is read. "
                "Give --data, and any validation file with --data.validation."
            )


def _locations(config: DataConfig) -> list[str]:
    return [shown(as_path(each)) for key in DataConfig.LOCATIONS for each in config.locations(key)]


def _marker_path(run_dir: PathLike, locations: list[str]) -> Path:
    digest = hashlib.sha256(ascii([str(as_path(run_dir)), locations]).encode()).hexdigest()
    return cache_folder() / "named-data" / digest[:32]
