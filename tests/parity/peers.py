"""Running transformers and llama.cpp on a folder or a file."""

import json
import os
import subprocess
import sys

import numpy as np

TEXTS = [
    "def f(x):\n\treturn  x ** 2  # It's 3.14159\r\n\n\n    pass   ",
    "1234567890 12,345 ٣٤٥ and 2027-01-02",
    "春眠不觉晓，处处闻啼鸟。 naïve café",
    "🙂 👨‍👩‍👧 🇯🇵!!! the cat sat slowly \n",
]


def their_model(folder):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not (report["missing_keys"] or report["mismatched_keys"])
    return model


def their_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def outputs(folder, ids, messages):
    """The logits of the ids, the ids of `TEXTS`, and those of the conversation's prompt."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.chat_template and tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True
    )
    encoded = [tokenizer(text).input_ids for text in TEXTS]
    return their_logits(their_model(folder), ids).tolist(), encoded, prompt and prompt["input_ids"]


def outputs_of_version_4(*requests):
    """`outputs` for each request, from a process that has the older transformers."""
    env = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]}
    done = subprocess.run(
        [sys.executable, __file__],
        input=json.dumps(requests),
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [(np.array(logits), *rest) for logits, *rest in json.loads(done.stdout)]


def llama_cpp(program, path, *flags):
    command = [program, "-m", path, *map(str, flags)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_cpp_text(path, prompt, count, banned=()):
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "--temp", 0, "-t", 1, "-c", 256]
    bare = ["-no-cnv", "--no-display-prompt", "--no-warmup"]
    bare += [flag for token in banned for flag in ("--logit-bias", f"{token}-inf")]
    # It prints from a thread, and now and then exits first. Whole output ends in a blank line.
    for _ in range(8):
        text = llama_cpp("llama-completion", path, "-p", prompt, "-n", count, *exact, *bare)
        if text.endswith("\n\n"):
            break
    return text


def llama_cpp_ids(path, text):
    (file := path.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(llama_cpp("llama-tokenize", path, "-f", file, "--ids", "--no-escape"))


if __name__ == "__main__":
    import transformers

    assert transformers.__version__.startswith("4.")
    print(json.dumps([outputs(*request) for request in json.load(sys.stdin)]))
