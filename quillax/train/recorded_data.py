"""The data that a run's record names. This module does not import JAX.

Anyone may have written the record. So it never causes a request to the web, and files are used only
if their tokens have its fingerprint, which a stranger cannot know for private ones.
"""

from collections.abc import Collection
from typing import Any

from quillax.config import DataConfig
from quillax.data.corpus import Corpus
from quillax.data.packed_corpus import open_data
from quillax.errors import InputError
from quillax.files import is_web
from quillax.saved.run_folder import Run


def recorded_corpus(run: Run, **moved: Any) -> Corpus:
    """What the run was trained on. `moved` are data settings that say where that is now."""
    config = run.config.updated({"data": moved})
    taken_from_record(config.data, typed=moved)
    corpus = open_data(config, run.tokenizer)
    if corpus.fingerprint != run.history.data_fingerprint:
        raise InputError(
            "The run was trained on other data than is there now. Name the data with --data, and "
            "any validation file with --data.validation."
        )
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
