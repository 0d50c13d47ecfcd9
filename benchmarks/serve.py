"""Many clients at once, some hanging up and some sending rubbish, against each client alone."""

import argparse
import concurrent.futures
import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--clients", type=int, default=64)
parser.add_argument("--rounds", type=int, default=5)
flags = parser.parse_args()

command = [sys.executable, "-m", "quillax", "serve", flags.model, "--port=0", "--precision=float32"]
server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def ask(number):
    body = {"prompt": f"Fact number {number} is", "seed": number, "max_tokens": 8 + number % 24}
    hangs_up, is_rubbish = number % 8 == 0, number % 8 == 1
    content = json.dumps(body | {"stream": True, "max_tokens": 999} if hangs_up else body)
    with contextlib.closing(http.client.HTTPConnection(address, timeout=600)) as connection:
        connection.request("POST", "/v1/completions", content[::-1] if is_rubbish else content)
        response = connection.getresponse()
        if hangs_up or is_rubbish:
            return response.status, response.read(5), 0
        reply = json.load(response)
        return response.status, reply["choices"][0]["text"], reply["usage"]["completion_tokens"]


def timed(label, workers):
    started = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        answers = list(pool.map(ask, range(flags.clients)))
    rate = sum(tokens for *_, tokens in answers) / (time.perf_counter() - started)
    memory = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
    print(f"{label}: {rate:.0f} tokens/s, {int(memory) / 1024:,.0f} MB", flush=True)
    return answers


try:
    address = next(line for line in server.stderr if "Serving" in line).split("//")[-1].strip()
    alone = timed("one at a time", 1)
    for number in range(flags.rounds):
        assert timed(f"together, round {number + 1}", flags.clients) == alone
finally:
    server.terminate()
