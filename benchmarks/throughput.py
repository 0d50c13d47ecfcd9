"""Training tokens/s against eager PyTorch with fused AdamW, on the same model."""

import argparse
import json
import sys
import sysconfig

from measure import TORCH_PEER, quillax, run, spread

from quillax import ModelConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--torch-python", default=sys.executable, help="Has torch and transformers.")
parser.add_argument("--torch-precisions", nargs="+", default=["float32", "bfloat16"])
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--rounds", type=int, default=3)
defaults = {"layers": 6, "width": 384, "heads": 6, "context": 256, "vocab_size": 8192}
for key, value in (defaults | {"batch_size": 8}).items():
    parser.add_argument(f"--{key.replace('_', '-')}", type=int, default=value)
flags = parser.parse_args()

model = {key: getattr(flags, key) for key in defaults}
hidden_width = ModelConfig(**model).hidden_width
shape = json.dumps(model | {"hidden_width": hidden_width, "batch_size": flags.batch_size})
ours = [
    *(f"--model.{key}={value}" for key, value in model.items()),
    f"--model.mlp-ratio={hidden_width / flags.width}",
    f"--train.batch-size={flags.batch_size}",
    f"--train.steps={flags.steps}",
    f"--data={sysconfig.get_path('stdlib')}/*.py",
    "--data.validation=0",
]
theirs = [flags.torch_python, TORCH_PEER, "throughput", "--shape", shape, "--steps", flags.steps]

results = {}
for _ in range(flags.rounds):  # In turn, so that a slow spell falls on all alike.
    for precision in flags.torch_precisions:
        outcome = run(*theirs, *["--bfloat16"] * (precision == "bfloat16"))
        results.setdefault(f"PyTorch {precision}", []).append(outcome)
    for optimizer in "adamw", "muon":
        outcome = quillax("train", *ours, "--optimizer.name", optimizer)
        results.setdefault(f"Quillax {optimizer}", []).append(outcome)

rates = {name: [each["tokens_per_second"] for each in runs] for name, runs in results.items()}
peer = max((each for name, each in rates.items() if name.startswith("PyTorch")), key=sum)
for name, runs in results.items():
    ratios = [own / other for own, other in zip(rates[name], peer, strict=True)]
    print(
        f"{name}: {spread(rates[name], 0)} tokens/s, {spread(ratios, 2)} x the best peer, "
        f"{spread([each.peak_megabytes for each in runs], 0)} MB"
    )
