"""Generation in a process that `quillax.load` leaves alone, and in one tuned as by the command."""

import argparse
import json
import random
import resource
import sys
import time

from measure import run, spread

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--precision", default="float32")
parser.add_argument("--rounds", type=int, default=3, help="Processes for each side, in turn.")
parser.add_argument("--side", choices=["alone", "tuned"], help=argparse.SUPPRESS)
flags = parser.parse_args()


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def measure():
    import quillax
    from quillax.model.kernels import runtime

    if flags.side == "tuned":
        runtime.tune_process()
    model = quillax.load(flags.model, flags.precision)
    rng = random.Random(0)
    greedy = {"temperature": 0, "ignore_eos": True, "no_speculation": True}
    longest = min(512, model.context - 1)

    def prompt(length):
        """New each time, so that the prefix cache does not hold it."""
        return [rng.randrange(model.tokenizer.vocab_size) for _ in range(length)]

    works = {
        "one": lambda: model.generate([prompt(4)], max_tokens=48, **greedy),
        "streamed": lambda: list(model.stream("Once", max_tokens=48, **greedy)),
        "sixteen": lambda: model.generate([prompt(4) for _ in range(16)], max_tokens=24, **greedy),
        "prefill": lambda: model.generate([prompt(longest)], max_tokens=1, **greedy),
        "logits": lambda: model.logits(prompt(longest)),
    }
    figures = {}
    for name, work in works.items():
        work()  # Compiles.
        started, faults = time.perf_counter(), page_faults()
        for _ in range(3):
            work()
        figures[f"{name}, ms"] = 1000 * (time.perf_counter() - started) / 3
        figures[f"{name}, page faults"] = (page_faults() - faults) / 3
    return figures


if flags.side:
    print(json.dumps(measure()))
    sys.exit()

outcomes = {"alone": [], "tuned": []}
for _ in range(flags.rounds):
    for side, found in outcomes.items():
        found.append(run(sys.executable, *sys.argv, "--side", side))
for key in json.loads(outcomes["alone"][0].output.splitlines()[-1]):
    cells = (f"{side} {spread([each[key] for each in found])}" for side, found in outcomes.items())
    print(f"{key:24}", *cells, sep="   ")
