"""Runs' settings and results, read without their weights. This module does not import JAX."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from upath import UPath

from quillax.common.files import RUN_MARKER, PathLike, as_path, reading
from quillax.config import Config
from quillax.errors import InputError
from quillax.saved.run_folder import History, RunFolder, TrainResult

# These do not change what a run computes.
_INCIDENTAL = {
    "train": "micro_batch_size remat log_every eval_every save_every save_minutes keep keep_every "
    "deterministic eval_contexts tensorboard wandb profile",
    "mesh": "data fsdp context tensor",
}


@dataclass(frozen=True)
class Summary:
    name: str
    folder: RunFolder
    config: Config
    history: History
    tokenizer: str
    result: TrainResult | None
    status: str

    @property
    def settings(self) -> dict[str, Any]:
        """Those that matter, by their flags' names."""
        flat = {
            f"{section}.{key.replace('_', '-')}": value
            for section, values in self.config.to_dict().items()
            for key, value in values.items()
            if key not in _INCIDENTAL.get(section, "").split()
        }
        model = self.config.model
        return flat | {
            "model.kv-heads": None
            if model.resolved_kv_heads == model.heads
            else model.resolved_kv_heads
        }


def read_runs(locations: PathLike | Sequence[PathLike]) -> list[Summary]:
    """Each location is a run, or a folder with runs directly in it, as a sweep's is."""
    paths: dict[str, UPath] = {}
    given: Any = locations if isinstance(locations, list | tuple) else [locations]
    for folder in map(as_path, given):
        with reading(folder):
            inside = [folder] if (folder / RUN_MARKER).exists() else sorted(folder.iterdir())
            found = [path for path in inside if path.is_dir() and (path / RUN_MARKER).exists()]
        if not found:
            raise InputError(f"{folder} holds no run. Name a run, or a sweep's folder.")
        paths |= {os.path.normpath(str(path)): path for path in found}
    if not paths:
        raise InputError("Name at least one run or sweep.")
    shared = os.path.commonpath([os.path.dirname(name) for name in paths])

    def summary(name: str, folder: RunFolder) -> Summary:
        result = folder.result()
        if result:
            status = "finished"
        elif folder.divergence():
            status = "diverged"
        else:
            status = "unfinished"
        return Summary(os.path.relpath(name, shared), folder, *folder.settings(), result, status)

    return [summary(name, RunFolder(path)) for name, path in paths.items()]


def differing(runs: Sequence[Summary]) -> list[str]:
    """The settings that are not the same in all."""
    every = [run.settings for run in runs]
    return [key for key in every[0] if any(each[key] != every[0][key] for each in every)]
