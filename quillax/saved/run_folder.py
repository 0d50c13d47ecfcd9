"""A run's settings, tokenizer and result. This module does not import JAX."""

import contextlib
import importlib.metadata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import filelock
import msgspec

from quillax.config import Config
from quillax.data.tokenizer import VOCABULARY_FILE, Tokenizer, load_tokenizer
from quillax.errors import InputError
from quillax.files import (
    RUN_MARKER,
    PathLike,
    as_path,
    claim_folder,
    read_record,
    shown,
    write_record,
    writing,
)

_RECORDED_PACKAGES = ("quillax", "jax", "flax", "optax", "orbax-checkpoint")


class _Record(msgspec.Struct):
    VERSION: ClassVar[int] = 1

    format_version: int
    settings: dict[str, dict[str, Any]]
    steps: int
    tokenizer_fingerprint: str
    data_fingerprint: str
    versions: dict[str, str]


@dataclass(frozen=True)
class Run:
    """What a run was started with."""

    config: Config
    steps: int
    tokenizer: Tokenizer
    data_fingerprint: str


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands. The `val_` figures are None if nothing was held out."""

    step: int
    tokens: int
    parameters: int
    val_loss: float | None
    val_bits_per_byte: float | None
    tokens_per_second: float | None
    sample: str | None


class RunFolder:
    def __init__(self, location: PathLike) -> None:
        self.path = as_path(location)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self._result = self.path / "result.json"

    def existing_run(self) -> Run | None:
        """The run here, or None if the folder is free. Anything else in it is refused."""
        claim_folder(self.path, RUN_MARKER, "the run")
        # A kill can leave the record without its vocabulary, but only before the first step.
        started = (self.path / VOCABULARY_FILE).exists() or self.checkpoints.exists()
        return self.read() if started else None

    def read(self) -> Run:
        if not (self.path / RUN_MARKER).exists():
            found = "is not a Quillax run" if self.path.exists() else "was not found"
            raise InputError(f"{self.path} {found}. Name a folder that `quillax train` made.")
        record = read_record(self.path / RUN_MARKER, _Record)
        tokenizer = load_tokenizer(self.path)
        if tokenizer.fingerprint != record.tokenizer_fingerprint:
            raise InputError(
                f"{self.path / VOCABULARY_FILE} is not the one this run was trained on."
            )
        config = Config().updated(record.settings)
        return Run(config, record.steps, tokenizer, record.data_fingerprint)

    def write(self, run: Run) -> None:
        settings = run.config.to_dict()
        data = settings["data"]
        # Absolute, so that `inspect batch` finds the data from anywhere.
        data["paths"] = [shown(as_path(path)) for path in data["paths"]]
        if isinstance(data["validation"], str):
            data["validation"] = shown(as_path(data["validation"]))
        data["tokenizer"] = data["tokenizer"] and shown(data["tokenizer"])
        versions = {}
        for name in _RECORDED_PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(name)
        fingerprints = run.tokenizer.fingerprint, run.data_fingerprint
        with writing(self.path):
            record = _Record(_Record.VERSION, settings, run.steps, *fingerprints, versions)
            write_record(self.path / RUN_MARKER, record)
            run.tokenizer.save(self.path / VOCABULARY_FILE)

    def result(self) -> TrainResult | None:
        """The result, if the run has finished."""
        return read_record(self._result, TrainResult) if self._result.exists() else None

    def finish(self, result: TrainResult) -> None:
        with writing(self._result):
            write_record(self._result, result)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. The system drops the lock when a process dies."""
        lock = filelock.FileLock(self.path.path + "/.lock", blocking=False)
        with writing(self.path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"Another job is training {self.path}. Stop it, or name another folder."
                ) from None
        try:
            yield
        finally:
            lock.release()
