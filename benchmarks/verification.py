"""What verifying tokens costs, against a training step, for corpora of several sizes.

The same batches are read from prepared data with its hashes and without them, in turn.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import quillax
from quillax.data.batching.batches import Batches
from quillax.data.corpus import open_corpus
from quillax.data.storage.stream import TokenStream

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--presets", nargs="+", default=["tiny", "small"])
parser.add_argument("--tokens", nargs="+", type=float, default=[1e7, 1e8, 1e9])
parser.add_argument("--steps", type=int, default=100, help="Trained, to time a step.")
flags = parser.parse_args()

DOCUMENT_BYTES = 10**7
BATCHES = 512


def prepared(folder, tokens):
    """Random letters, of which each is a token."""
    rng = np.random.default_rng(0)
    (texts := folder / "text").mkdir(parents=True)
    for number, start in enumerate(range(0, tokens, DOCUMENT_BYTES)):
        size = min(DOCUMENT_BYTES, tokens - start)
        rng.integers(97, 123, size, np.uint8).tofile(texts / f"{number}.txt")
    quillax.prepare(folder / "data", quillax.DataConfig(paths=[texts], validation=0))
    return folder / "data"


def unverified(corpus):
    (source,) = corpus.sources
    files = [file._replace(hashes=None) for file in source.tokens.files]
    return dataclasses.replace(corpus, sources=[source._replace(tokens=TokenStream(files))])


def seconds_to_read(batches, first):
    started = time.perf_counter()
    for step in range(first, first + BATCHES):
        batches.at(step)
    return (time.perf_counter() - started) / BATCHES


with tempfile.TemporaryDirectory() as scratch:
    folders = {int(size): prepared(Path(scratch, str(size)), int(size)) for size in flags.tokens}
    for preset in flags.presets:
        step = None
        for size, folder in folders.items():
            config = quillax.Config.from_preset(
                preset, data={"paths": folder}, train={"steps": flags.steps}
            )
            if step is None:
                result = quillax.Trainer(config, Path(scratch, preset)).fit()
                step = config.train.batch_size * config.row_length / result.tokens_per_second
            started = time.perf_counter()
            corpus = open_corpus(config.data)
            opening = time.perf_counter() - started
            bare = unverified(corpus)
            # The first pass is dropped, since it alone would pay for the disk.
            sides = [Batches(each, config) for each in (bare, corpus, bare)]
            rounds = [[seconds_to_read(side, 1 + n * BATCHES) for side in sides] for n in range(5)]
            _, verified, plain = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{preset}, {size:,} tokens: opened in {1e3 * opening:.0f} ms; a batch takes "
                f"{1e3 * verified:.3f} ms verified and {1e3 * plain:.3f} ms not; verifying is "
                f"{(verified - plain) / step:.2%} of a {1e3 * step:.1f} ms step"
            )
