"""A run's settings, tokenizer and result. This module does not import JAX."""

import contextlib
import importlib.metadata
import uuid
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import filelock
import msgspec

from quillax.common.files import (
    RUN_MARKER,
    PathLike,
    as_path,
    claim_folder,
    is_local,
    reading,
    shown,
    writing,
)
from quillax.common.records import read_record, write_record
from quillax.config import Config, DataConfig
from quillax.config.settings import Count, Positive
from quillax.data.batching.position import Position
from quillax.errors import InputError, QuillaxError
from quillax.saved.checkpoint_record import recorded_steps
from quillax.tokenizers.tokenizer import VOCABULARY_FILE, Tokenizer
from quillax.tokenizers.vocabularies import load_tokenizer

_RECORDED_PACKAGES = ("quillax", "jax", "flax", "optax", "orbax-checkpoint")

_MetricRow = dict[str, int | float | dict[str, float | None] | None]


class Origin(msgspec.Struct, frozen=True):
    """The checkpoint that a run started from. A branch also has its optimizer state and step."""

    run: str
    step: int
    is_branch: bool

    @property
    def branch_step(self) -> int | None:
        return self.step if self.is_branch else None


class Ramp(msgspec.Struct, frozen=True):
    """How a branch's learning rate gets from its parent's to its own schedule."""

    step: int
    level: float
    """The parent's rate at that step, as a fraction of the peak."""
    length: Positive
    """The steps that any rise takes."""


class History(msgspec.Struct, frozen=True):
    """What the settings alone do not say."""

    steps: Count
    data_fingerprint: str
    source_fingerprints: list[str]
    position: Position = Position()
    """Where in the data it began."""
    origin: Origin | None = None
    last_rewind: str | None = None
    """The last --rewind, so that a restarted job does not repeat it."""
    ramp: Ramp | None = None
    data_digests: dict[str, str] = {}
    data_rules: int = 1
    """The version of the rules by which its data is found and read."""
    identity: str | None = None
    """Marks the run's checkpoints. Runs that would save the same ones have the same."""


class _Record(msgspec.Struct):
    VERSION: ClassVar[int] = 2

    format_version: int
    settings: dict[str, dict[str, Any]]
    tokenizer_fingerprint: str
    history: History
    versions: dict[str, str]


class _Diverged(msgspec.Struct):
    message: str


class RunSettings(NamedTuple):
    config: Config
    history: History
    tokenizer_fingerprint: str


@dataclass(frozen=True)
class Run:
    config: Config
    tokenizer: Tokenizer
    history: History

    @property
    def steps(self) -> int:
        return self.history.steps


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands. The `val_` figures are None if nothing was held out."""

    step: int
    tokens: int
    parameters: int
    flops: float
    val_loss: float | None
    val_bits_per_byte: float | None
    tokens_per_second: float | None
    sample: str | None
    val_loss_by_context: dict[int, float | None] | None = None
    """For `train.eval_contexts`. A context that the model cannot read has None."""


class RunFolder:
    def __init__(self, location: PathLike) -> None:
        self.path = as_path(location)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self._result, self._lock = self.path / "result.json", self.path / ".lock"
        self._diverged = self.path / "diverged.json"
        self._job = uuid.uuid4().hex

    def existing_run(self) -> Run | None:
        """The run here, or None if the folder is free. Anything else in it is refused."""
        claim_folder(self.path, RUN_MARKER, "the run")
        # A kill can leave the record without its vocabulary, but only before the first step.
        started = (self.path / VOCABULARY_FILE).exists() or self.checkpoints.exists()
        return self.read() if started else None

    def settings(self) -> RunSettings:
        """Like `read`, but without loading the tokenizer."""
        with reading(self.path):
            if not (self.path / RUN_MARKER).exists():
                found = "is not a Quillax run" if self.path.exists() else "was not found"
                raise InputError(f"{self.path} {found}. Name a folder that `quillax train` made.")
        record = read_record(self.path / RUN_MARKER, _Record)
        config = Config().updated(record.settings)
        return RunSettings(config, record.history, record.tokenizer_fingerprint)

    def read(self) -> Run:
        config, history, fingerprint = self.settings()
        tokenizer = load_tokenizer(self.path)
        if tokenizer.fingerprint != fingerprint:
            raise InputError(f"{self.path / VOCABULARY_FILE} is not the one that this run used.")
        return Run(config, tokenizer, history)

    def write(self, run: Run) -> None:
        settings = run.config.to_dict()
        data = settings["data"]
        # Absolute, so that `inspect batch` and branches find the data from anywhere.
        for key in DataConfig.LOCATIONS:
            if absolute := [shown(as_path(path)) for path in run.config.data.locations(key)]:
                data[key] = absolute[0] if isinstance(data[key], str) else absolute
        if data["tokenizer"]:
            data["tokenizer"] = shown(data["tokenizer"])
        versions = {}
        for name in _RECORDED_PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(name)
        record = _Record(
            _Record.VERSION, settings, run.tokenizer.fingerprint, run.history, versions
        )
        with writing(self.path):
            write_record(self.path / RUN_MARKER, record)
            run.tokenizer.save(self.path / VOCABULARY_FILE)
            self._diverged.unlink(missing_ok=True)

    def metric_rows(self) -> list[dict[str, Any]]:
        """Without any row that a kill cut short."""
        rows = []
        with reading(self.metrics):
            for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                    rows.append(msgspec.json.decode(line, type=_MetricRow))
        return rows

    def result(self) -> TrainResult | None:
        """The result, if the run has finished."""
        return read_record(self._result, TrainResult) if self._result.exists() else None

    def finish(self, result: TrainResult) -> None:
        self.check_lock_still_held()
        with writing(self._result):
            write_record(self._result, result)

    def divergence(self) -> str | None:
        """How the run diverged, if that is how its last attempt ended."""
        return read_record(self._diverged, _Diverged).message if self._diverged.exists() else None

    def note_divergence(self, message: str) -> None:
        with writing(self._diverged):
            write_record(self._diverged, _Diverged(message))

    def saved_steps(self) -> list[int]:
        """The steps whose save was completed, oldest first."""
        try:
            with reading(self.checkpoints):
                return recorded_steps(self.checkpoints)
        except InputError as error:  # The user named the run, and that was found.
            raise QuillaxError(str(error)) from None

    def require_step(self, step: int | None) -> int:
        """That step if it is kept; by default, the newest."""
        steps = self.saved_steps()
        if not steps:
            raise InputError(f"{self.path} has no checkpoint yet. Train it first.")
        if step is not None and step not in steps:
            kept = ", ".join(map(str, steps))
            raise InputError(f"{self.path} has no step {step}. It keeps {kept}.")
        if step is None and (result := self.result()) and result.step > steps[-1]:
            raise InputError(
                f"{self.path} finished at step {result.step}, but that checkpoint is missing. "
                f"Restore it, or add --rewind {steps[-1]} to the run's own command. To use step "
                f"{steps[-1]} as it is, move result.json away."
            )
        return steps[-1] if step is None else step

    def newest_good_step(self, before: float = float("inf")) -> str:
        earlier = [step for step in self.saved_steps() if step < before]
        return f"The newest good step is {earlier[-1]}." if earlier else "No step is saved yet."

    def forget_result(self) -> None:
        with writing(self._result):
            self._result.unlink(missing_ok=True)

    def lock(self, cleanup: contextlib.ExitStack) -> None:
        """Become the one job that writes here, until `cleanup` closes.

        On a disk, that is a lock, which the system drops when a process dies. A bucket cannot
        tell a dead job from a live one, so there the newest job takes over.
        """
        with writing(self.path):
            if not is_local(self.path):
                self._lock.write_text(self._job)
                return
            try:
                cleanup.enter_context(filelock.FileLock(self._lock.path, blocking=False))
            except filelock.Timeout:
                raise InputError(
                    f"Another job is training {self.path}. Stop it, or name another folder."
                ) from None

    def check_lock_still_held(self) -> None:
        with writing(self.path):
            if not is_local(self.path) and self._lock.read_text() != self._job:
                raise QuillaxError(f"A newer job has taken over {self.path}, so this one stops.")
