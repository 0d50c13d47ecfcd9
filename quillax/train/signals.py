"""SIGTERM and Ctrl-C as a request that the loop answers between steps."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any, Generic, Self, TypeVar

from quillax.errors import Stopped

Value = TypeVar("Value")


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

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        if self.signal_number:
            raise Stopped(self.signal_number)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.signal_number = self.signal_number or number


class Background(Generic[Value]):
    """Work in a thread. Compiling there overlaps other work, and cannot hold up a signal."""

    def __init__(self, work: Callable[[], Value]) -> None:
        self._future: Future[Value] = Future()
        threading.Thread(target=self._run, args=(work,)).start()

    def result(self, check: Callable[[], None] = lambda: None) -> Value:
        while not wait([self._future], timeout=0.05).done:
            check()
        return self._future.result()

    def _run(self, work: Callable[[], Value]) -> None:
        try:
            self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)
