"""Decoding on random weights: 8B against memory bandwidth, and 124M beside transformers."""

import os
import time

from harness import TOY_MODEL, make_parser, run_bench, run_peer

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The other processes need the device too.

import jax

from quillax import bench

flags = make_parser(__doc__).parse_args()
shape = TOY_MODEL if flags.toy else {}


def memory_bandwidth():
    """Bytes a second that a plain sum reads."""
    values = jax.random.uniform(jax.random.key(0), (2**20 if flags.toy else 2**30,))
    values.sum().block_until_ready()
    started = time.perf_counter()
    jax.block_until_ready([values.sum() for _ in range(50)])
    return 50 * values.nbytes / (time.perf_counter() - started)


bandwidth = memory_bandwidth()
print(f"{jax.devices()[0].device_kind} reads {bandwidth / 1e9:,.0f} GB/s", flush=True)
for precision in "bfloat16", "int8":
    found = run_bench(
        flags, "llama-8b", "--only=decode", f"--precision={precision}", "--sequences=1"
    )
    rate, share = (
        found["decode_tokens_per_second"]["1"],
        found["decode_bytes_per_second"] / bandwidth,
    )
    print(f"llama-8b, {precision}: {rate:,.1f} tokens/s, {share:.1%} of the bandwidth", flush=True)

counts = [2] if flags.toy else [1, 64]
found = run_bench(flags, "gpt2-124m", "--only=decode", "--sequences", *counts)
for count in counts:
    rate = found["decode_tokens_per_second"][str(count)]
    print(f"gpt2-124m, {count} at once: {rate:,.0f} tokens/s", flush=True)
    for cache in "dynamic", "static":
        lengths = {"sequences": count, "prompt": bench.PROMPT, "new_tokens": bench.NEW_TOKENS}
        peer = run_peer(flags, "decoding", shape=shape, cache=cache, **lengths)["tokens_per_second"]
        print(f"  {rate / peer:.2f} x transformers with a {cache} cache ({peer:,.0f})", flush=True)
