"""Time and memory for each token of a forward and backward pass, as a windowed row grows."""

import argparse
import time

import jax
import numpy as np
from measure import spread

from quillax import ModelConfig
from quillax.batch import Batch, Tokens
from quillax.model import Kernels, Transformer, initial_params
from quillax.model.kernels import runtime

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--window", type=int, default=256)
parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 16_384])
parser.add_argument("--rounds", type=int, default=5)
flags = parser.parse_args()

runtime.enable_compile_cache()
runtime.tune_process()
config = ModelConfig(layers=2, width=256, context=max(flags.lengths), window=flags.window)
model = Transformer(config, Kernels(platform=jax.default_backend()), vocab_size=259)
params = model.kernels.jit(lambda: initial_params(model, jax.random.key(0)))()


def loss(params, ids):
    return model.loss(params, Batch(Tokens(ids), ids))[0]


rows = {n: np.random.default_rng(0).integers(0, 256, (1, n), np.int32) for n in flags.lengths}
for name, function in {"forward": loss, "forward and backward": jax.grad(loss)}.items():
    programs = {n: model.kernels.jit(function).lower(params, rows[n]).compile() for n in rows}
    times = {length: [] for length in rows}
    for _ in range(1 + flags.rounds):
        for length, program in programs.items():
            started = time.perf_counter()
            jax.block_until_ready(program(params, rows[length]))
            times[length].append((time.perf_counter() - started) / length)
    for length, program in programs.items():
        own, shortest = np.array(times[length][1:]), times[flags.lengths[0]][1:]
        memory = program.memory_analysis().temp_size_in_bytes / length / 1024
        print(
            f"{name}, {length:,} tokens: {spread(own * 1e6, 0)} microseconds a token, "
            f"{spread(own / shortest, 2)} x the shortest; {memory:.1f} KiB a token"
        )
