"""Validation loss with a GPU's rounding, emulated on the CPU, beside float32's over several seeds.

The GPU's kernels run as they would there, except that XLA's attention stands in for cuDNN's.
"""

import argparse
import dataclasses
import tempfile
from unittest import mock

import quillax
from quillax.model.kernels.hardware import Device

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text")
parser.add_argument("--preset", default="tiny")
parser.add_argument("--seeds", type=int, default=3)
flags = parser.parse_args()

as_gpu = dataclasses.replace(Device.current(), platform="gpu", has_bfloat16=True)
with mock.patch.object(Device, "current", return_value=as_gpu):
    for precision in "float32", "bfloat16", "float8":
        losses = []
        for seed in range(flags.seeds):
            train = {"precision": precision, "seed": seed}
            config = quillax.Config.from_preset(
                flags.preset, data={"paths": flags.text}, train=train
            )
            with tempfile.TemporaryDirectory() as folder:
                losses.append(quillax.Trainer(config, f"{folder}/run").fit().val_loss)
        print(f"{precision}: {' '.join(f'{loss:.4f}' for loss in losses)}", flush=True)
