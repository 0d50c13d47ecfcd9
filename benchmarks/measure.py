"""Timing whole processes, for the benchmarks in this folder."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

TORCH_PEER = Path(__file__).with_name("torch_gpt.py")


@dataclass
class Outcome:
    seconds: float
    peak_megabytes: float
    """Of the largest process."""
    output: str

    def __getitem__(self, key):
        return json.loads(self.output.splitlines()[-1])[key]


def run(*command, env=None):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, env=env)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0), err.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{err.read()}")
        return Outcome(seconds, usage.ru_maxrss / 1024, out.read())


def quillax(verb, *flags, python=sys.executable):
    """Run a verb that writes a folder, with empty caches."""
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"QUILLAX_CACHE": f"{scratch}/cache"}
        return run(python, "-m", "quillax", verb, f"{scratch}/out", *flags, "--json", env=env)


def spread(values, digits=1):
    """The median, and the range if there is one."""
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low} to {high})"
