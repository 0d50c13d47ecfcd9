import subprocess
import sys

import pytest

SETUP = """
import os, signal, time
from quillax.cli.signals import raise_on_signals
from quillax.errors import Stopped
raise_on_signals()
def stop(*_):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.01)
try:
    {}
    time.sleep(60)
except Stopped:
    print("stopped")
"""
SWALLOWING = "import __main__\ntry:\n    __main__.stop()\nexcept BaseException:\n    pass\n"


@pytest.mark.parametrize("work", ["import swallowing", "type('A', (), {'__del__': stop})()"])
def test_a_signal_is_not_lost_in_an_import_or_a_finalizer(tmp_path, work):
    (tmp_path / "swallowing.py").write_text(SWALLOWING)
    command = [sys.executable, "-c", SETUP.format(work)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("stopped\n", "")


THROUGH_THE_COMMAND = """
import os, signal, time
from quillax import cli
def stop(_):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.01)
def compare(flags):
    type("A", (), {"__del__": stop})()
    time.sleep(5)
cli.compare.add_flags = lambda parser: parser.set_defaults(action=compare)
cli.run()
"""


def test_the_command_stops_for_a_signal_in_a_finalizer():
    command = [sys.executable, "-c", THROUGH_THE_COMMAND, "compare"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (143, "")
