"""Where rows of metrics go: metrics.jsonl, each step once, and any tracker that is asked for."""

import contextlib
import hashlib
import importlib.util
from collections.abc import Callable
from typing import Any

import msgspec

from quillax import cluster
from quillax.common.files import is_local, writing
from quillax.common.records import atomic_writer
from quillax.config import TrainConfig
from quillax.errors import missing_extra
from quillax.saved.run_folder import Run, RunFolder

Row = dict[str, Any]

_TRACKER_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb"}


def check_trackers(config: TrainConfig) -> None:
    for name, module in _TRACKER_MODULES.items():
        if getattr(config, name) and not importlib.util.find_spec(module):
            raise missing_extra(f"train.{name}", name)


class MetricsLog(contextlib.ExitStack):
    """Only the first host writes."""

    def __init__(self, run: Run, folder: RunFolder, resumed_at: int) -> None:
        """Drop the rows that a resumed run will write again."""
        super().__init__()
        self.folder, self.path = folder, folder.metrics
        self.last: Row = {}
        self._file_bytes = bytearray()
        self._trackers: list[Callable[[dict[str, float], int], None]] = []
        if not cluster.is_first():
            return
        for row in folder.metric_rows():
            if isinstance(step := row.get("step"), int) and step <= resumed_at:
                self.last = row
                self._file_bytes += msgspec.json.encode(row) + b"\n"
        self._write_whole()
        self._start_trackers(run, resumed_at)

    def write(self, row: Row) -> None:
        """A value that is not finite is written as null, since JSON has no such numbers."""
        self.last = row
        line = msgspec.json.encode(row) + b"\n"
        if not is_local(self.path):
            self._file_bytes += line
        elif cluster.is_first():
            with writing(self.path), self.path.open("ab") as file:
                file.write(line)
        self._track(row)

    def replace_last(self, row: Row) -> None:
        """Correct the row of the resumed step, before any other is written."""
        earlier = self._file_bytes.splitlines(keepends=True)[:-1]
        self.last = row
        self._file_bytes = bytearray().join([*earlier, msgspec.json.encode(row), b"\n"])
        self._write_whole()
        self._track(row)

    def upload(self) -> None:
        """A bucket cannot append, so there the file is written whole, before each save."""
        if cluster.is_first() and not is_local(self.path):
            self._write_whole()

    def _track(self, row: Row) -> None:
        for tracker in self._trackers:
            tracker(_scalars(row), row["step"])

    def _write_whole(self) -> None:
        self.folder.check_lock_still_held()
        with writing(self.path), atomic_writer(self.path) as file:
            file.write(self._file_bytes)

    def _start_trackers(self, run: Run, resumed_at: int) -> None:
        if logs := run.config.train.tensorboard:
            import tensorboardX

            with writing(logs):
                writer = self.enter_context(
                    tensorboardX.SummaryWriter(logs, purge_step=resumed_at + 1)
                )

            def add_scalars(row: dict[str, float], step: int) -> None:
                for name, value in row.items():
                    writer.add_scalar(name, value, step)

            self._trackers.append(add_scalars)
        if project := run.config.train.wandb:
            import wandb

            # The data's paths may be signed URLs, so they are not sent.
            settings = {
                name: values for name, values in run.config.to_dict().items() if name != "data"
            }
            identity = f"{self.folder.path} {run.history.data_fingerprint}"
            tracked = wandb.init(
                project=project,
                name=self.folder.path.name,
                id=hashlib.sha256(ascii(identity).encode()).hexdigest()[:16],
                resume="allow",
                config=settings,
                settings=wandb.Settings(console="off", x_disable_meta=True),
            )
            self.callback(tracked.finish)  # ExitStack calls it on exit.
            self._trackers.append(lambda row, step: tracked.log(row, step=step))


def _scalars(row: Row) -> dict[str, float]:
    flat: dict[str, float] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat |= {f"{key}/{name}": each for name, each in value.items()}
        elif value is not None and key != "step":
            flat[key] = value
    return flat
