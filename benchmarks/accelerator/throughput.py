"""Training rate: GPT-2 124M beside PyTorch, then MFU at 1B in bfloat16 and float8."""

from harness import TOY_MODEL, make_parser, run_bench, run_peer

parser = make_parser(__doc__)
parser.add_argument("--profiles", help="A folder for a profiler trace of each of Quillax's steps.")
flags = parser.parse_args()
shape, seconds = (TOY_MODEL, 0) if flags.toy else ({}, 4)


def bench(preset, batch_size, precision):
    options = [f"--train.batch-size={batch_size}", f"--train.precision={precision}"]
    if flags.profiles:
        options.append(f"--train.profile={flags.profiles}/{preset}-{precision}")
    found = run_bench(flags, preset, "--only=train", *options)
    mfu = f"{found['mfu']:.1%}" if found["mfu"] else "unknown"
    rate = found["tokens_per_second"]
    print(f"{preset}, {precision}, {found['device']}: {rate:,.0f} tokens/s, MFU {mfu}", flush=True)
    return rate


rows, micro_batches = (1, 2) if flags.toy else (64, 8)
peer = run_peer(
    flags, "throughput", shape=shape, rows=rows, micro_batches=micro_batches, seconds=seconds
)["tokens_per_second"]
print(f"PyTorch: {peer:,.0f} tokens/s", flush=True)
print(f"{bench('gpt2-124m', 512, 'bfloat16') / peer:.2f} x PyTorch")

# Each GPU's share of the preset's batch on a host of 8.
bfloat16, float8 = (bench("base-1b", 64, precision) for precision in ("bfloat16", "float8"))
print(f"float8: {float8 / bfloat16:.2f} x bfloat16")
