"""A sweep of small cells against the same cells as separate commands, each from empty caches."""

import argparse
import itertools
import os
import sys
import tempfile

from measure import quillax, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text")
parser.add_argument("--steps", type=int, default=100)
flags = parser.parse_args()

grid = {"optimizer.learning-rate": [0.01, 0.02, 0.04], "train.seed": [0, 1, 2]}
common = ["--data", flags.text, "--train.steps", flags.steps]
together = quillax(
    "sweep", *common, "--grid", *(f"{k}={','.join(map(str, v))}" for k, v in grid.items())
)
with tempfile.TemporaryDirectory() as scratch:  # The commands share a cache too.
    env = os.environ | {"QUILLAX_CACHE": f"{scratch}/cache"}
    apart = []
    for number, values in enumerate(itertools.product(*grid.values())):
        own = [f"--{key}={value}" for key, value in zip(grid, values, strict=True)]
        command = ["-m", "quillax", "train", f"{scratch}/{number}", *common, *own, "--json"]
        apart.append(run(sys.executable, *command, env=env))
assert [cell["val_loss"] for cell in together["cells"]] == [each["val_loss"] for each in apart]
seconds = sum(each.seconds for each in apart)
print(f"sweep {together.seconds:.1f} s, commands {seconds:.1f} s: {together.seconds / seconds:.2f}")
