"""Training tokens/s and peak memory against PyTorch with fused AdamW, on the same model."""

import argparse
import dataclasses
import json
import sys

from measure import TORCH_PEER, run, spread

from quillax import Config

# A preset, changes to its model, and the rows in a batch.
SHAPES = {
    "6x384": (
        "tiny",
        {
            "layers": 6,
            "width": 384,
            "heads": 6,
            "context": 256,
            "vocab_size": 8192,
            "mlp_ratio": 8 / 3,
        },
        8,
    ),
    "gpt2-124m": ("gpt2-124m", {"vocab_size": 50_257}, 2),
}
PEERS = {
    "eager": [],
    "compiled": ["--compile"],
    "compiled-bfloat16": ["--compile", "--bfloat16"],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--torch-python", default=sys.executable, help="Has torch and transformers.")
parser.add_argument("--shape", choices=SHAPES, default="6x384")
parser.add_argument("--batch-size", type=int)
parser.add_argument(
    "--peers", nargs="+", choices=PEERS, help="By default, compiled at our precision."
)
parser.add_argument("--optimizers", nargs="+", default=["adamw"])
parser.add_argument("--seconds", type=int, default=10)
parser.add_argument("--rounds", type=int, default=3)
flags = parser.parse_args()

preset, changes, rows = SHAPES[flags.shape]
model, rows = Config.from_preset(preset, model=changes).model, flags.batch_size or rows
shape = dataclasses.asdict(model) | {"hidden_width": model.hidden_width, "batch_size": rows}
ours = [
    f"--preset={preset}",
    *(f"--model.{key}={value}" for key, value in changes.items()),
    f"--train.batch-size={rows}",
    f"--seconds={flags.seconds}",
    "--only=train",
    "--json",
]
theirs = [flags.torch_python, TORCH_PEER, "throughput", "--shape", json.dumps(shape)]
# Asked in a process of its own, which then lets go of any accelerator.
ask = "from quillax.model.kernels.hardware import Device; print(Device.current().precision)"
has_bfloat16 = "bfloat16" in run(sys.executable, "-c", ask).output

results = {}
for _ in range(flags.rounds):  # In turn, so that a slow spell falls on all alike.
    for peer in flags.peers or ["compiled" + "-bfloat16" * has_bfloat16]:
        outcome = run(*theirs, "--seconds", flags.seconds, *PEERS[peer])
        results.setdefault(f"PyTorch {peer}", []).append(outcome)
    for optimizer in flags.optimizers:
        outcome = run(
            sys.executable, "-m", "quillax", "bench", *ours, "--optimizer.name", optimizer
        )
        results.setdefault(f"Quillax {optimizer}", []).append(outcome)

rates = {name: [each["tokens_per_second"] for each in runs] for name, runs in results.items()}
peer = max((each for name, each in rates.items() if name.startswith("PyTorch")), key=sum)
for name, runs in results.items():
    ratios = [own / other for own, other in zip(rates[name], peer, strict=True)]
    print(
        f"{name}: {spread(rates[name], 0)} tokens/s, {spread(ratios, 2)} x the best peer, "
        f"{spread([each.peak_megabytes for each in runs], 0)} MB"
    )
