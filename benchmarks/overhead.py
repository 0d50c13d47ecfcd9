"""What the loop and its saves cost, against calling the bare jitted step.

Each step of a real run is timed as it is called; the rest of the run's time is overhead.
"""

import argparse
import sysconfig
import tempfile
import time
from unittest import mock

import jax

import quillax
from quillax.saved.checkpoints import Checkpoints
from quillax.train.loop import Loop

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--preset", default="small")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--save-every", type=int, default=100)
flags = parser.parse_args()

steps, saves = [], []


def timed(function, spans):
    def call(*arguments):
        started = time.perf_counter()
        result = jax.block_until_ready(function(*arguments))
        spans.append((started, time.perf_counter()))
        return result

    return call


data = {"paths": f"{sysconfig.get_path('stdlib')}/*.py", "validation": 0}
train = {"steps": flags.steps, "save_every": flags.save_every}
config, compile_step = (
    quillax.Config.from_preset(flags.preset, data=data, train=train),
    Loop._compile,
)
with (
    tempfile.TemporaryDirectory() as folder,
    mock.patch.object(Loop, "_compile", lambda loop: timed(compile_step(loop), steps)),
    mock.patch.object(Checkpoints, "save", timed(Checkpoints.save, saves)),
):
    quillax.Trainer(config, folder).fit()

bare, stalls = (sum(end - start for start, end in spans) for spans in (steps, saves[:-1]))
loop = steps[-1][1] - steps[0][0] - bare - stalls
stall, interval = stalls / (len(saves) - 1), quillax.TrainConfig.save_every
share = stall / (interval * bare / len(steps))
print(f"step {1e3 * bare / len(steps):.1f} ms, loop overhead {loop / bare:.2%}")
print(f"save stall {1e3 * stall:.0f} ms, {share:.2%} of {interval} steps")
