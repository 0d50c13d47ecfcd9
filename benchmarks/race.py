"""Whole-process time and held-out bits a byte: the presets against nanoGPT's CPU recipe."""

import argparse
import sys

from measure import TORCH_PEER, quillax, run, spread

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", help="One UTF-8 file. Its last tenth is held out.")
parser.add_argument("--torch-python", default=sys.executable, help="Has torch and transformers.")
parser.add_argument("--peer", help="A shell command to time instead, such as nanoGPT's own.")
parser.add_argument("--python", nargs="+", default=[sys.executable], help="Each has Quillax.")
parser.add_argument("--presets", nargs="+", default=["tiny", "small"])
parser.add_argument("--seeds", type=int, default=3)
flags = parser.parse_args()

if flags.peer:
    peer = run("sh", "-c", flags.peer)
    print(f"peer: {peer.seconds:.1f} s, ending with", *peer.output.splitlines()[-3:], sep="\n  ")
else:
    peer = run(flags.torch_python, TORCH_PEER, "race", "--text", flags.text)
    print(f"peer: {peer.seconds:.1f} s, {peer['val_bits_per_byte']:.3f} bits a byte")

for python in flags.python:
    for preset in flags.presets:
        settings = ["--data", flags.text, "--data.validation", 0.1, "--preset", preset]
        runs = [
            quillax("train", *settings, "--train.seed", seed, python=python)
            for seed in range(flags.seeds)
        ]
        print(
            f"{preset}, {python}: {spread([each.seconds for each in runs])} s, "
            f"{spread([each['val_bits_per_byte'] for each in runs], 3)} bits a byte, "
            f"{spread([peer.seconds / each.seconds for each in runs])} x sooner",
            flush=True,
        )
