"""Whole-process time and held-out bits a byte, against nanoGPT's CPU recipe or any command.

Flags that are not listed here go to `quillax train`.
"""

import argparse
import sys
import tempfile

from measure import TORCH_PEER, quillax, run, spread

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("text", help="One file to train on.")
parser.add_argument("--validation", default=0.1, help="A file. By default, the last tenth.")
parser.add_argument("--vocab-size", help="Train a tokenizer first, and count its time.")
parser.add_argument("--sample-bytes", default="1e7", help="Of text for that tokenizer.")
parser.add_argument("--torch-python", default=sys.executable, help="Has torch and transformers.")
parser.add_argument("--peer", help="A shell command to time instead, such as nanochat's own.")
parser.add_argument("--python", nargs="+", default=[sys.executable], help="Each has Quillax.")
parser.add_argument("--presets", nargs="+", default=["tiny"])
parser.add_argument("--seeds", type=int, default=3)
flags, extra = parser.parse_known_args()

if flags.peer:
    peer = run("sh", "-c", flags.peer)
    print(f"peer: {peer.seconds:.1f} s, ending with", *peer.output.splitlines()[-3:], sep="\n  ")
else:
    peer = run(flags.torch_python, TORCH_PEER, "race", "--text", flags.text)
    print(f"peer: {peer.seconds:.1f} s, {peer['val_bits_per_byte']:.3f} bits a byte")


def trained(python, *settings):
    """The seconds that it took, and the bits a byte that it reached."""
    data, seconds = ["--data", flags.text], 0
    with tempfile.TemporaryDirectory() as scratch:
        if flags.vocab_size:
            command = python, "-m", "quillax", "tokenizer", "train", scratch
            sizes = "--vocab-size", flags.vocab_size, "--sample-bytes", flags.sample_bytes
            seconds = run(*command, *data, *sizes).seconds
            data += ["--data.tokenizer", scratch]
        held_out = "--data.validation", flags.validation
        outcome = quillax("train", *data, *held_out, *settings, *extra, python=python)
    return seconds + outcome.seconds, outcome["val_bits_per_byte"]


for python in flags.python:
    for preset in flags.presets:
        runs = [trained(python, "--preset", preset, "--train.seed", n) for n in range(flags.seeds)]
        times, losses = zip(*runs, strict=True)
        print(
            f"{preset}, {python}: {spread(times)} s, {spread(losses, 3)} bits a byte, "
            f"{spread([peer.seconds / each for each in times], 2)} x sooner",
            flush=True,
        )
