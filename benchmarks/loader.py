"""Tokens/s of the loader alone, at an early and a late step."""

import argparse
import tempfile
import time
from pathlib import Path

from measure import spread

from quillax import Config
from quillax.data.batching.batches import Batches
from quillax.data.corpus import open_corpus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="By default, sparse token files made for the purpose.")
parser.add_argument("--tokens", type=float, default=1e11, help="Size of those files together.")
parser.add_argument("--files", type=int, default=1000)
parser.add_argument("--context", type=int, default=1024)
parser.add_argument("--batch-size", type=int, default=512)
flags = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    for number in range(0 if flags.data else flags.files):
        with Path(scratch, f"{number}.bin").open("wb") as file:
            file.truncate(2 * int(flags.tokens / flags.files))
    config = Config.from_preset(
        model={"context": flags.context},
        train={"batch_size": flags.batch_size},
        data={"paths": flags.data} if flags.data else {"paths": scratch, "tokenizer": "bytes"},
    )
    started = time.perf_counter()
    batches = Batches(open_corpus(config.data), config)
    size = len(batches.corpus.sources[0].tokens)
    print(f"{size:,} tokens, opened in {time.perf_counter() - started:.1f} s")

    rates = {1: [], 10**9: []}
    for offset in range(0, 120, 24):
        for first, measured in rates.items():
            started = time.perf_counter()
            tokens = sum(batches.at(first + offset + n).targets.size for n in range(24))
            measured.append(tokens / (time.perf_counter() - started) / 1e6)
    for first, measured in rates.items():
        print(f"from step {first:,}: {spread(measured)} million tokens/s")
