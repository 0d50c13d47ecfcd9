"""SIGTERM and Ctrl-C as exceptions, raised only where they cannot be lost."""

import os
import signal
import sys
import threading
import traceback
from types import FrameType

from quillax.errors import Stopped

RETRY_SECONDS = 0.05


def raise_on_signals() -> None:
    signal.signal(signal.SIGTERM, _stop)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _stop)
    sys.unraisablehook = _unraisable


def _stop(number: int, frame: FrameType | None) -> None:
    # An exception inside a native module's import is swallowed, or aborts the process.
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    if any(name.startswith("<frozen importlib") for name in files):
        _resend_soon(number)
        return
    raise Stopped(number) if number == signal.SIGTERM else KeyboardInterrupt


def _unraisable(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception from a finalizer, or from the collector's callback."""
    if isinstance(lost.exc_value, KeyboardInterrupt):
        _resend_soon(getattr(lost.exc_value, "signal_number", signal.SIGINT))
    elif not _is_abandoned_transfer(lost.exc_value):
        sys.__unraisablehook__(lost)


def _is_abandoned_transfer(error: BaseException | None) -> bool:
    """Once one of a checkpoint's reads or writes has failed, Orbax complains of all the others."""
    was_cancelled = isinstance(getattr(error, "__cause__", None), GeneratorExit)
    return was_cancelled or str(error) == "Event loop is closed"


def _resend_soon(number: int) -> None:
    threading.Timer(RETRY_SECONDS, os.kill, (os.getpid(), number)).start()
