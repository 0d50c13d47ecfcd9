"""A last-word task against lm-eval with its transformers back end, in float32."""

import argparse
import json
import sys
import time

from measure import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", help="JSONL with context and continuation.")
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--limit", type=int, default=500)
parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16], help="The peer's.")
parser.add_argument("--torch-python", default=sys.executable, help="Has lm-eval and transformers.")
parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
flags = parser.parse_args()

if flags.as_peer:
    import datasets
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM

    with open(flags.task, encoding="utf-8") as file:
        items = [{"text": "{context} {continuation}".format(**json.loads(line))} for line in file]
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(items[: flags.limit]))
    datasets.load_dataset = lambda *_, **__: data
    model = HFLM(flags.model, device="cpu", dtype="float32", batch_size=flags.batch_sizes[0])
    manager, started = lm_eval.tasks.TaskManager(), time.perf_counter()
    options = {"tasks": ["lambada_openai"], "task_manager": manager, "bootstrap_iters": 0}
    result = lm_eval.simple_evaluate(model, **options)["results"]["lambada_openai"]
    seconds = time.perf_counter() - started
    figures = {"accuracy": result["acc,none"], "perplexity": result["perplexity,none"]}
    print(json.dumps(figures | {"seconds": seconds}))
    sys.exit()

task = ["--task", flags.task, "--limit", flags.limit, "--precision=float32", "--json"]
ours = run(sys.executable, "-m", "quillax", "eval", f"hf:{flags.model}", *task)
print(f"Quillax: {ours.seconds:.1f} s, {ours['accuracy']:.4f}, {ours['perplexity']:.3f}")
for size in flags.batch_sizes:
    peer = run(flags.torch_python, *sys.argv, "--as-peer", "--batch-sizes", size)
    print(
        f"lm-eval, batch {size}: {peer.seconds:.1f} s ({peer.seconds / ours.seconds:.2f} x), "
        f"{peer['seconds']:.1f} s once loaded ({peer['seconds'] / ours.seconds:.2f} x), "
        f"{peer['accuracy']:.4f}, {peer['perplexity']:.3f}"
    )
