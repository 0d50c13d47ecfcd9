"""Generation rates against transformers and llama.cpp, greedy and never stopping early."""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from llama_peer import LlamaCpp
from measure import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--works", nargs="+", default=["one", "sixteen", "mixed", "prefill", "long"])
parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16", "int8"])
parser.add_argument("--torch-precisions", nargs="*", default=["float32", "bfloat16"])
parser.add_argument("--torch-python", default=sys.executable, help="Has torch and transformers.")
parser.add_argument("--python", nargs="+", default=[sys.executable], help="Each has Quillax.")
parser.add_argument("--patience", type=float, default=10, help="Seconds for a peer's first token.")
parser.add_argument("--llama-cpp", help="A folder of its programs. By default, the one on PATH.")
parser.add_argument("--repeats", type=int, default=3, help="Each rate is a median of so many.")
parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
flags = parser.parse_args()

rng = random.Random(0)
# Each request's prompt and output lengths.
WORKS = {
    "one": [(4, 64)],
    "sixteen": [(4, 48)] * 16,
    "mixed": [(round(2 ** rng.uniform(2, 7)), round(2 ** rng.uniform(3, 8))) for _ in range(64)],
    "prefill": [(512, 1)],
    "long": [(1980, 64)],
}


def prompt(length):
    """New each time, so that no cache holds it."""
    return [rng.randrange(100, 10_000) for _ in range(length)]


def seconds(work, repeats=1):
    def once():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(repeats))


def rate(name, generate, warm):
    requests = WORKS[name]
    if name == "long":  # Decoding alone.
        return generate(requests, decoding_rate=True)
    if warm:
        generate(requests)
    tokens = requests[0][0] if name == "prefill" else sum(made for _, made in requests)
    return tokens / seconds(lambda: generate(requests), 1 if name == "mixed" else flags.repeats)


def ours(precision):
    import jax

    import quillax
    from quillax.generate.options import Sampling

    model = quillax.load(f"hf:{flags.model}", precision)

    def generate(requests, decoding_rate=False):
        plain = {"temperature": 0, "ignore_eos": True, "no_speculation": True}
        asked = [(prompt(read), Sampling(made, **plain)) for read, made in requests]
        list(model.complete(asked))
        if not decoding_rate:
            return None
        # A second time, the prompt is in the cache.
        return requests[0][1] / seconds(lambda: list(model.complete(asked)), flags.repeats)

    rates = {name: rate(name, generate, warm=True) for name in flags.works}
    unread = model.params["embedding"].nbytes * ("head" in model.params)
    weights = sum(x.nbytes for x in jax.tree.leaves(model.params)) - unread
    cache = sum(x.nbytes for x in jax.tree.leaves(model.engine.programs.caches.empty(1, 256))) / 256
    block, total = jax.numpy.ones((4096, 2**16)), jax.jit(lambda x: x.sum(axis=1))
    peak = block.nbytes / min(seconds(lambda: total(block).block_until_ready()) for _ in range(5))
    for name, tokens in ("one", 36), ("long", 2012):
        if name in rates:
            rates[f"{name}, % of bandwidth"] = 100 * rates[name] * (weights + tokens * cache) / peak
    return rates | {"bandwidth, GB/s": peak / 1e9}


def transformers_rates(precision):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=precision)

    def batch(requests):
        width, made = map(max, zip(*requests, strict=True))
        ids = torch.tensor([[0] * (width - read) + prompt(read) for read, _ in requests])
        lengths = {"min_new_tokens": made, "max_new_tokens": made}
        model.generate(ids, attention_mask=ids > 0, do_sample=False, pad_token_id=0, **lengths)

    def generate(requests, decoding_rate=False):
        if decoding_rate:
            with torch.inference_mode():
                token = torch.tensor([[1]])
                cache = model(
                    torch.tensor([prompt(requests[0][0])]), logits_to_keep=1
                ).past_key_values
                return 1 / seconds(lambda: model(token, past_key_values=cache), 20)
        # No user knows the output lengths beforehand, so batches are of like prompts.
        ordered = sorted(requests, key=lambda request: request[0])
        return [batch(ordered[start : start + 16]) for start in range(0, len(ordered), 16)]

    batch([(4, 2)])
    probe = seconds(lambda: batch([(16, 1)])) / 16
    # Without bfloat16 instructions, its products of many rows would take hours.
    works = [name for name in flags.works if name == "one" or probe * 512 < flags.patience]
    return {name: rate(name, generate, warm=False) for name in works}


def llama_cpp_rates(folder):
    # Sequences, prompt and output lengths, and the tokens that are already in the cache.
    sizes = {
        "one": (1, 0, 64),
        "sixteen": (16, 4, 48),
        "prefill": (1, 512, 0),
        "long": (1, 0, 64, 1980),
    }
    with tempfile.TemporaryDirectory() as scratch:
        path, rates = f"{scratch}/model.gguf", {}
        export = "export", f"hf:{flags.model}", path, "--format=gguf", "--precision=int8"
        run(sys.executable, "-m", "quillax", *export)
        peer = LlamaCpp(folder, path, flags.repeats)
        for name in filter(sizes.get, flags.works):
            rates[name], settings = peer.rate(*sizes[name])
            print(f"llama.cpp is fastest at {name} with", *settings, flush=True)
        return rates


def show(side, figures, digits=1):
    print(f"{side}:", {name: round(value, digits) for name, value in figures.items()}, flush=True)


if flags.side:
    side, precision = flags.side
    print(json.dumps((ours if side == "quillax" else transformers_rates)(precision)))
    sys.exit()

sides = [(flags.torch_python, "transformers", each) for each in flags.torch_precisions]
sides += [(python, "quillax", each) for python in flags.python for each in flags.precisions]
on_path, peer_rates = shutil.which("llama-bench"), {}
if folder := flags.llama_cpp or (on_path and Path(on_path).resolve().parent):
    show("llama.cpp Q8_0", peer_rates := llama_cpp_rates(folder))
for python, *side in sides:
    rates = json.loads(run(python, *sys.argv, "--side", *side).output.splitlines()[-1])
    show(" ".join(side), rates)
    if peer_rates and side == ["quillax", "int8"]:
        show("  over llama.cpp", {name: rates[name] / x for name, x in peer_rates.items()}, 2)
