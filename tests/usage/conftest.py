import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def shell():
    """Runs a command as a user would, on one device, and returns its stdout and stderr."""

    def run(*command, cwd=None, env=None):
        own = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
        own["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{own['PATH']}"
        done = subprocess.run(
            list(map(str, command)),
            cwd=cwd,
            env=own | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=290,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run
