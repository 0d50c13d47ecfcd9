"""Whole commands on inputs that nothing was tuned for, at one size and at ten times that."""

import argparse
import itertools
import json
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from measure import run

# Each has the smaller count, and the command. The inputs below are made for both counts.
CASES = {
    "tiny files": (1000, "prepare {out} --data files{n}"),
    "MB in one file": (10, "prepare {out} --data mb{n}.txt --data.tokenizer odd.json"),
    "MB for a tokenizer": (10, "tokenizer train {out} --data mb{n}.txt --vocab-size 5003"),
    "layers of width 32": (24, "train {out} {brief} --model.width 32 --model.layers {n}"),
    "ids, an odd number": (10_007, "train {out} {brief} --model.vocab-size {n}"),
    "tokens of context": (400, "train {out} {brief} --train.batch-size 1 --model.context {n}"),
    "pairs to train on": (
        10_000,
        "train {out} {brief} --data.paths pairs{n}.jsonl --model.architecture encoder-decoder",
    ),
    "prompts": (100, "generate run --input prompts{n}.jsonl --max-tokens 32"),
    "prompts with 4 beams": (
        100,
        "generate run --input prompts{n}.jsonl --max-tokens 16 --beams 4",
    ),
    "tokens from a window": (1000, "generate run --prompt a --ignore-eos --max-tokens {n}"),
    "texts to embed": (1000, "embed run --input prompts{n}.jsonl"),
    "texts to score": (1000, "eval run --data prompts{n}.jsonl --data.text-key prompt"),
    "texts to score, carried": (
        1000,
        "eval run --data prompts{n}.jsonl --data.text-key prompt --carry",
    ),
    "cells to plan": (50, "sweep {out} {brief} --dry-run --grid train.seed={seeds}"),
    "runs to compare": (50, "compare runs{n}"),
    "runs to report": (50, "report runs{n} --out {out}"),
    "words to inspect": (2, "inspect attention run --text '{words}' --out {out}"),
    "words to tokenize": (2000, "inspect tokens run --text '{words}'"),
    "neighbours": (10, "inspect neighbors run --text if --top {n}"),
    "steps in, for a batch": (10**8, "inspect batch run --step {n}"),
    "cells to run": (50, "sweep {out} {brief} --data.validation 0.01 --grid train.seed={seeds}"),
    "rows to fit": (100, "fit points{n}.csv"),
    "chats to tune on": (10_000, "finetune {out} --from run --data chats{n}.jsonl --train.steps 5"),
    "questions": (1000, "eval run --task questions{n}.jsonl"),
    "layers to export": (4, "export deep{n} {out} --format hf"),
    "layers to export as GGUF": (4, "export deep{n} {out} --format gguf"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", default=[""], help="Cases whose names hold any of these.")
flags = parser.parse_args()


def quillax(command):
    return run(sys.executable, "-m", "quillax", *shlex.split(command))


def make_inputs():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text("utf-8") for path in paths)
    lines = [line.strip()[:40] for line in text.splitlines() if len(line.strip()) > 10]

    def records(name, count, record):
        some = itertools.islice(itertools.cycle(lines), count)
        Path(f"{name}{count}.jsonl").write_text("".join(json.dumps(record(x)) + "\n" for x in some))

    Path("text.txt").write_text(text[:100_000], "utf-8")
    quillax("tokenizer train odd.json --data text.txt --vocab-size 1001")
    quillax(
        "train run --data text.txt --data.tokenizer odd.json --model.window 48 --train.steps 50"
    )
    for scale in 1, 10:
        # In pieces, since a child's peak memory counts from its parent's.
        with open(f"mb{10 * scale}.txt", "w", encoding="utf-8") as file:
            file.writelines(text[n % 3 * 10**6 :][: 10**6] for n in range(10 * scale))
        os.mkdir(f"files{1000 * scale}")
        for number, line in enumerate(lines[: 1000 * scale]):
            Path(f"files{1000 * scale}/{number}.txt").write_text(line, "utf-8")
        records("pairs", 10_000 * scale, lambda line: {"source": line, "target": line[::-1]})
        records("chats", 10_000 * scale, lambda line: {"prompt": line[:9], "completion": line[9:]})
        records("questions", 1000 * scale, lambda line: {"text": f"{line} x"})
        sizes = [(10 ** (6 + n % 7 / 2), 10 ** (8 + n % 11 / 3), n) for n in range(100 * scale)]
        rows = (f"{p},{t},{2 + 99 * p**-0.3 + 400 * t**-0.3 + n % 13 / 999}\n" for p, t, n in sizes)
        Path(f"points{100 * scale}.csv").write_text("parameters,tokens,loss\n" + "".join(rows))
        deep = f"--model.layers {4 * scale} --model.width 256 --train.batch-size 1"
        quillax(f"train deep{4 * scale} --data text.txt --train.steps 1 {deep}")
        for count in 100 * scale, 1000 * scale:
            records("prompts", count, lambda line: {"prompt": line})
        for number in range(50 * scale):
            left_out = shutil.ignore_patterns("checkpoints")
            shutil.copytree("run", f"runs{50 * scale}/{number}", ignore=left_out)


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    os.environ["QUILLAX_CACHE"] = f"{scratch}/cache"
    make_inputs()
    for number, (name, (count, command)) in enumerate(CASES.items()):
        if not any(word in name for word in flags.only):
            continue
        cells = []
        for n in count, 10 * count:
            brief = "--train.steps 5" + " --data text.txt" * ("data.paths" not in command)
            few = range(min(n, 20_000))
            values = {"seeds": ",".join(map(str, few)), "words": "if " * len(few), "brief": brief}
            outcome = quillax(command.format(n=n, out=f"out{number}-{n}", **values))
            cells.append(f"{n:,}: {outcome.seconds:.1f} s, {outcome.peak_megabytes:,.0f} MB")
        print(name, *cells, sep=" | ", flush=True)
