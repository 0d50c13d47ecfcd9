"""GPT-2 124M in PyTorch for a fixed time, then the default recipe, on the same source code.

Each call tries one of the peer's rates. Flags that are not listed here go to `quillax train`.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import quillax
from quillax.data.corpus import open_tokens

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--torch-python", default=sys.executable, help="Has torch and transformers.")
parser.add_argument("--folder", type=Path, default=sysconfig.get_path("purelib"))
parser.add_argument("--rate", type=float, default=6e-4, help="The peer's.")
parser.add_argument("--seconds", type=int, default=240, help="The peer's. 0 leaves it out.")
parser.add_argument("--rows", type=int, nargs=2, default=[64, 8], help="At once, and times a step.")
parser.add_argument("--held-out", type=int, default=2**18)
flags, extra = parser.parse_known_args()

with tempfile.TemporaryDirectory() as scratch:
    texts = {path.read_text("utf-8", "replace") for path in flags.folder.rglob("*.py")}
    shuffled = np.random.default_rng(0).permutation(np.array(sorted(texts), object))
    with open(f"{scratch}/code.jsonl", "w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in shuffled)
    data = quillax.DataConfig(paths=f"{scratch}/code.jsonl")
    tokenizer = quillax.train_tokenizer(f"{scratch}/bpe.json", data, 50_257, 10**8)
    ids = np.concatenate([*open_tokens(data.paths, data, tokenizer).blocks()]).astype(np.uint16)
    ids[: -flags.held_out].tofile(f"{scratch}/train.bin")
    ids[-flags.held_out :].tofile(f"{scratch}/val.bin")

    if flags.seconds:
        peer = [flags.torch_python, Path(__file__).parents[1] / "torch_gpt.py", "timed"]
        shape = json.dumps({"rate": flags.rate, "rows": flags.rows, "end": tokenizer.end_of_text})
        options = "--text", scratch, "--shape", shape, "--seconds", str(flags.seconds)
        print("PyTorch:", subprocess.check_output([*peer, *options], text=True), end="")
    ours = [
        sys.executable,
        "-m",
        "quillax",
        "train",
        f"{scratch}/run",
        "--preset=base-160m",
        "--json",
    ]
    ours += [
        "--data",
        f"{scratch}/train.bin",
        f"{scratch}/val.bin",
        f"--data.tokenizer={scratch}/bpe.json",
    ]
    result = json.loads(
        subprocess.check_output([*ours, "--train.batch-size=128", "--train.tokens=3e7", *extra])
    )
    seconds = result["tokens"] / result["tokens_per_second"]
    print(f"Quillax: val_loss {result['val_loss']:.4f} after {seconds:.1f} s of steps")
