"""Whole commands that make one token: the first with an empty compile cache, and then again."""

import argparse
import os
import sys
import tempfile

from measure import run, spread

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--precision", default="float32")
flags = parser.parse_args()

with tempfile.TemporaryDirectory() as cache:
    options = [
        "--prompt",
        "The capital of France is",
        "--max-tokens=1",
        "--precision",
        flags.precision,
    ]
    command = [sys.executable, "-m", "quillax", "generate", flags.model, *options]
    first, *later = (
        run(*command, env=os.environ | {"QUILLAX_CACHE": cache}).seconds for _ in range(4)
    )
print(f"first {first:.1f} s, then {spread(later)} s")
