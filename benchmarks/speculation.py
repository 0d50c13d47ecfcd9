"""Guessing ahead against plain decoding: on edits of a text's passages, and on free writing."""

import argparse
import time
from pathlib import Path

import quillax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--precision")
parser.add_argument("--passages", type=int, default=3)
flags = parser.parse_args()

model = quillax.load(flags.model, flags.precision)
paragraphs = [" ".join(each.split()) for each in flags.text.read_text("utf-8").split("\n\n")]
passages = [each for each in paragraphs if 400 < len(each) < 500 and each.count(" the ") > 3]
chosen = passages[:: len(passages) // flags.passages][: flags.passages]
fix = "Fix the spelling mistakes in this text, and change nothing else:\n\n"
requests = [fix + each.replace(" the ", " teh ", 2) for each in chosen] + [
    "Write a story about a fox."
]

for request in requests:
    messages, seconds, replies = [{"role": "user", "content": request}], {}, {}
    for plain in (True, False) * 2:  # The first two compile, and put the prompt in the cache.
        started = time.perf_counter()
        (replies[plain],) = model.chat(
            messages, temperature=0, max_tokens=120, no_speculation=plain
        )
        seconds[plain] = time.perf_counter() - started
    print(
        f"{len(replies[True].token_ids)} tokens, {seconds[True] / seconds[False]:.2f} x as fast, "
        f"{'the same' if replies[True] == replies[False] else 'different'}: {replies[False].text!r}"
    )
