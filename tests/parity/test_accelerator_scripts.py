"""The scripts that measure a GPU still run, at toy size."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "benchmarks" / "accelerator"


@pytest.mark.parametrize(
    ("command", "last_line"),
    [
        ("correctness.py", r"int8 decoding: [\d.]+, against"),
        ("throughput.py", r"float8: [\d.]+ x bfloat16"),
        ("decoding.py", r"[\d.]+ x transformers with a static cache"),
        ("time_to_loss.py --tries 1", r"Quillax: loss \d\.\d+ after"),
        ("loss_curves.py --seeds 0 --precisions float8", r"validation \d\.\d+"),
    ],
)
def test_a_script_runs_to_its_end(command, last_line, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    script, *flags = command.split()
    output = subprocess.check_output([sys.executable, SCRIPTS / script, "--toy", *flags], text=True)
    assert re.search(last_line, output.splitlines()[-1])
