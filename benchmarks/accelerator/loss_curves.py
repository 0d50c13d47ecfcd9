"""Whether bfloat16 and float8 follow float32's loss, beside the spread between seeds."""

import json
import tempfile
from pathlib import Path

import numpy as np
from harness import TOY_MODEL, make_parser, model_flags, run_quillax
from source_corpus import data_flags, write_corpus

MODEL = {"layers": 6, "width": 512, "heads": 4, "context": 512}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--corpus", help="A folder in which to keep the tokens between calls.")
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16", "float8"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    flags = parser.parse_args()
    shape, steps = (TOY_MODEL, 4) if flags.toy else (MODEL, 600)
    options = [*model_flags(shape), f"--train.steps={steps}", "--train.batch-size=16"]
    options += ["--preset=base-160m", "--train.log-every=1"]

    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.corpus or scratch
        write_corpus(folder, shape.get("vocab_size", 8192), is_toy=flags.toy)
        for precision in flags.precisions:
            for seed in flags.seeds:
                run = Path(scratch, f"{precision}-{seed}")
                varied = f"--train.precision={precision}", f"--train.seed={seed}"
                result = run_quillax("train", run, *data_flags(folder), *options, *varied)
                rows = (run / "metrics.jsonl").read_text().splitlines()
                quarters = np.array_split([json.loads(row)["loss"] for row in rows], 4)
                curve = " ".join(f"{quarter.mean():.4f}" for quarter in quarters)
                print(
                    f"{precision}, seed {seed}: by quarter {curve}; "
                    f"validation {result['val_loss']:.4f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
