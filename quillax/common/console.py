"""Notes and progress, on stderr: a bar on a terminal, plain lines otherwise."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from typing import Protocol

from quillax.errors import without_secrets

SECONDS_BETWEEN_LINES = 2.0


class _Stderr(logging.Handler):
    # Looks the stream up on each use, because a progress bar swaps it.
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A closed pipe must not end a run.
            print(without_secrets(record.getMessage()), file=sys.stderr, flush=True)


log = logging.getLogger("quillax")
log.addHandler(_Stderr())
log.setLevel(log.level or logging.INFO)
log.propagate = False


class Report(Protocol):
    def __call__(self, done: int, detail: str = "") -> None: ...


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Report]:
    """Yield a function that takes the amount done so far and a few words on it."""
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        yield from _bar(label, total)
    else:
        yield _Lines(label, total)


def _bar(label: str, total: int) -> Iterator[Report]:
    import rich.console
    import rich.progress

    with rich.progress.Progress(
        label,
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.TimeRemainingColumn(),
        console=rich.console.Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
        transient=True,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, detail="": bar.update(task, completed=done, description=detail)


class _Lines:
    def __init__(self, label: str, total: int) -> None:
        self.label, self.total = label, total
        self.first_report: tuple[float, int] | None = None
        self.printed = time.monotonic()

    def __call__(self, done: int, detail: str = "") -> None:
        now, done = time.monotonic(), min(done, self.total)  # A total may be an estimate.
        if self.first_report is None:
            self.first_report = now, done
        started, done_at_start = self.first_report
        # Lines thin out as the work goes on, so a week's log stays readable.
        pause = min(60, max(SECONDS_BETWEEN_LINES, (now - started) / 20))
        if now - self.printed < pause or done == done_at_start:
            return
        self.printed = now
        seconds = (self.total - done) * (now - started) / (done - done_at_start)
        minutes, seconds = divmod(round(seconds), 60)
        hours, minutes = divmod(minutes, 60)
        left = f"{hours}:{minutes:02}:{seconds:02}"
        parts = [f"{self.label} {done / self.total:4.0%}", detail, f"{left} left"]
        log.info("  ".join(filter(None, parts)))
