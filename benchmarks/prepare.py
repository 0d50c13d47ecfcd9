"""`quillax prepare` against a plain tiktoken script, on a folder of JSONL files."""

import argparse
import filecmp
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tiktoken
from measure import run, spread

import quillax


def plain_script(folder, tokenizer, out):
    ranks = {token: rank for rank, token in enumerate(tokenizer.tokens) if token}
    encoding = tiktoken.Encoding(
        "peer", pat_str=tokenizer.pattern, mergeable_ranks=ranks, special_tokens={}
    )
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    with open(out, "wb") as sink:
        for path in sorted(Path(folder).glob("*.jsonl")):
            with path.open(encoding="utf-8", newline="\n") as source:
                while lines := source.readlines(2**23):
                    texts = [json.loads(line)["text"] for line in lines]
                    rows = encoding.encode_ordinary_batch(texts, num_threads=os.cpu_count())
                    for ids in filter(None, rows):
                        sink.write(np.array([tokenizer.end_of_text, *ids], dtype).data)


def compare(flags, scratch):
    peer = run(sys.executable, __file__, flags.folder, flags.tokenizer, "--plain", scratch / "peer")
    settings = "--data", f"{flags.folder}/*.jsonl", "--data.tokenizer", flags.tokenizer
    ours = run(sys.executable, "-m", "quillax", "prepare", scratch / "ours", *settings)
    with (scratch / "joined").open("wb") as joined:
        for part in json.loads((scratch / "ours/manifest.json").read_text())["parts"]:
            with (scratch / f"ours/parts/{part['name']}.tokens").open("rb") as tokens:
                shutil.copyfileobj(tokens, joined)
    if not filecmp.cmp(scratch / "joined", scratch / "peer", shallow=False):
        sys.exit("The ids differ.")
    return peer, ours


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("tokenizer", help="Anything that data.tokenizer takes.")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--plain", metavar="OUT", help="Be the plain script.")
flags = parser.parse_args()

if flags.plain:
    plain_script(flags.folder, quillax.load_tokenizer(flags.tokenizer), flags.plain)
    sys.exit()
rounds = []
for _ in range(flags.rounds):
    with tempfile.TemporaryDirectory() as scratch:
        rounds.append(compare(flags, Path(scratch)))
megabytes = sum(path.stat().st_size for path in Path(flags.folder).glob("*.jsonl")) / 1e6
for name, runs in zip(("plain script", "quillax"), zip(*rounds, strict=True), strict=True):
    rate, memory = [megabytes / r.seconds for r in runs], [r.peak_megabytes for r in runs]
    print(f"{name}: {spread(rate)} MB/s, {spread(memory, 0)} MB in the largest process")
ratios = [peer.seconds / ours.seconds for peer, ours in rounds]
print(f"{megabytes:,.0f} MB, identical ids, {spread(ratios)} x as fast")
