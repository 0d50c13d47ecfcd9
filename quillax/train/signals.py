"""SIGTERM and Ctrl-C as a request that the loop answers between steps."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import FrameType
from typing import Any, Self

from quillax import cluster
from quillax.errors import DivergedError, Stopped

POLL_SECONDS = 0.05


class StopRequest:
    """While this is entered, a signal only sets `signal_number`."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = signal.SIGINT, signal.SIGTERM
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        # A signal that came after the last step must still stop the caller, such as a sweep.
        if self.signal_number and (error is None or isinstance(error, DivergedError)):
            raise Stopped(self.signal_number) from error

    def check(self) -> None:
        """Raise on every host if any has had a signal."""
        if number := cluster.all_reduce_max(self.signal_number)[0]:
            raise Stopped(number)

    def wait_for[Value](self, work: Future[Value]) -> Value:
        """The result, unless a signal comes first."""
        while True:
            is_busy = not wait([work], timeout=POLL_SECONDS).done
            (is_any_host_busy,) = cluster.all_reduce_max(is_busy)
            if not is_any_host_busy:
                break
            self.check()
            if work.done():  # Another host is still busy, and `wait` no longer pauses.
                time.sleep(POLL_SECONDS)
        self.check()
        return work.result()

    def _note(self, number: int, _: FrameType | None) -> None:
        self.signal_number = self.signal_number or number


def in_background[Value](work: Callable[[], Value]) -> Future[Value]:
    """Compiling in a thread overlaps other work, and cannot hold up a signal."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future
