"""Running a stranger's Jinja template, within limits on its memory, its output and its time.

Jinja's sandbox limits none of those, and a template has many ways to build a huge value. So
templates run in a process of their own, `template_worker.py`, which the system holds to the limits.
"""

import atexit
import contextlib
import datetime
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quillax.errors import InputError

MAX_SECONDS = 5.0


def rendered(
    source: str, variables: Sequence[Mapping[str, Any]], now: datetime.datetime
) -> list[str]:
    """The template's output for each set of variables."""
    request = {
        "source": source,
        "variables": variables,
        "now": now.isoformat(),
        "seconds": MAX_SECONDS,
    }
    answer = _WORKER.ask(json.dumps(request).encode())
    if "error" in answer:
        raise InputError(f"The model's chat template failed: {answer['error']}")
    return answer["texts"]


class _Worker:
    """One process for all threads. It starts on first use, and again after it has ended."""

    _process: "subprocess.Popen[bytes] | None"

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def ask(self, request: bytes) -> dict[str, Any]:
        with self._lock:
            # Twice, because a scheduler's signal to every process of a job also ends this one.
            for _ in range(2):
                try:
                    if line := self._exchange(request):
                        return json.loads(line)
                except BaseException:
                    self._stop()  # Otherwise the next caller would read this one's answer.
                    raise
                if (status := self._stop()) == -signal.SIGPROF:
                    return {"error": f"it runs for over {MAX_SECONDS:g} seconds"}
            return {"error": f"its process ended with status {status}"}

    def _exchange(self, request: bytes) -> bytes:
        """A line of answer, or nothing if the process has ended."""
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("template_worker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent.
            )
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request + b"\n")
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        return line if line.endswith(b"\n") else b""

    def _stop(self) -> int | None:
        """End the process, if there is one, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        with contextlib.suppress(BrokenPipeError), process:  # Closes the pipes.
            pass
        return process.wait()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process = None


_WORKER = _Worker()
