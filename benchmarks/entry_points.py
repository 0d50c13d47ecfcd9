"""Each of a loaded model's methods, and the server, at one size and at ten times that.

The model is tiny, so the times are of what surrounds it. Each is the second of two calls.
"""

import concurrent.futures
import json
import logging
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from pathlib import Path

import quillax

logging.getLogger("quillax").setLevel(logging.WARNING)
text = Path(sysconfig.get_path("stdlib"), "pydoc_data/topics.py").read_text("utf-8")


def lines(count):
    return [text[n * 37 % 99_991 :][:20] for n in range(count)]


def turns(count):
    return [{"role": ("user", "assistant")[n % 2], "content": "Hi."} for n in range(count + 1)]


def serve(count, **options):
    def ask(prompt):
        body = json.dumps({"prompt": prompt, "max_tokens": 16, "ignore_eos": True} | options)
        with urllib.request.urlopen(f"{address}/v1/completions", body.encode()) as reply:
            return reply.read()

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        return list(pool.map(ask, lines(count)))


CASES = {
    "encode, characters": (10**6, lambda n: lm.tokenizer.encode((text * 20)[:n])),
    "decode, tokens": (10**6, lambda n: lm.tokenizer.decode([97] * n)),
    "logits, calls": (100, lambda n: [lm.logits([97] * (1 + k % 128)) for k in range(n)]),
    "next_tokens, calls": (100, lambda n: [lm.next_tokens(line) for line in lines(n)]),
    "generate, calls": (100, lambda n: [lm.generate(line, max_tokens=16) for line in lines(n)]),
    "generate, prompts": (1000, lambda n: lm.generate(lines(n), max_tokens=16, ignore_eos=True)),
    "stream, tokens": (1000, lambda n: list(lm.stream("a", max_tokens=n, ignore_eos=True))),
    "chat, turns": (100, lambda n: lm.chat(turns(n), max_tokens=16)),
    "embed, texts": (1000, lambda n: lm.embed(lines(n))),
    "likelihoods, pairs": (1000, lambda n: lm.likelihoods([(each, " a") for each in lines(n)])),
    "serve, requests": (200, serve),
    "serve, streams": (200, lambda n: serve(n, stream=True)),
}

with tempfile.TemporaryDirectory() as scratch:
    chats, run = Path(scratch, "chats.jsonl"), f"{scratch}/run"
    records = ({"prompt": line, "completion": line} for line in lines(1000))
    chats.write_text("".join(json.dumps(record) + "\n" for record in records))
    changes = {"data": {"paths": chats}, "model": {"window": 48, "context": 128}}
    quillax.Trainer(quillax.Config.from_preset(train={"steps": 50}, **changes), run).fit()
    lm, command = quillax.load(run), [sys.executable, "-m", "quillax", "serve", run, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "Serving" in line).split()[-1]
            for name, (count, call) in CASES.items():
                cells = []
                for n in count, 10 * count:
                    call(n)
                    started = time.perf_counter()
                    call(n)
                    cells.append(f"{n:,}: {time.perf_counter() - started:.3f} s")
                print(name, *cells, sep=" | ", flush=True)
        finally:
            server.terminate()
