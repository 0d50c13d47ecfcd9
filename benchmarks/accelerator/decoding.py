"""Decoding on random weights: as a share of memory bandwidth, and beside transformers' GPT-2."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax

from quillax import Config, bench

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--torch-python", default=sys.executable, help="Has torch and transformers.")
parser.add_argument("--large", default="llama-8b", help="The preset to hold against bandwidth.")
parser.add_argument("--sequences", type=int, nargs="+", default=[1, 64])
flags = parser.parse_args()

peer = [flags.torch_python, Path(__file__).parents[1] / "torch_gpt.py", "decode"]
shape = {"sequences": flags.sequences, "prompt": bench.PROMPT, "new": bench.NEW_TOKENS}
theirs = json.loads(subprocess.check_output([*peer, "--shape", json.dumps(shape)]))
ours = bench.decoding(Config.from_preset("gpt2-124m"), None, tuple(flags.sequences))
for rows, rate in ours.decode_tokens_per_second.items():
    print(
        f"124M, {rows} at once: {rate:,.0f} tokens/s, {rate / theirs[str(rows)]:.2f} x transformers"
    )

values = jax.random.uniform(jax.random.key(0), (2**28,))
values.sum().block_until_ready()
started = time.perf_counter()
jax.block_until_ready([values.sum() for _ in range(20)])
bandwidth = 20 * values.nbytes / (time.perf_counter() - started)
for precision in "bfloat16", "int8":
    found = bench.decoding(Config.from_preset(flags.large), precision, (1,))
    print(
        f"{flags.large}, {precision}: {found.decode_tokens_per_second[1]:,.1f} tokens/s, "
        f"{found.decode_bytes_per_second / bandwidth:.0%} of {bandwidth / 1e9:,.0f} GB/s"
    )
