"""The PyTorch peer: GPT-2 from `transformers`, or Quillax's default shape as its Qwen3.

Run by the other benchmarks in a process of its own, with a Python that has `torch` and
`transformers`. It prints one line of JSON.
"""

import argparse
import functools
import json
import math
import statistics
import time
from pathlib import Path

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def race(flags):
    """nanoGPT's README recipe for a CPU, on characters, with the last tenth held out."""
    text = Path(flags.text).read_text(encoding="utf-8")
    alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
    ids, cut = torch.tensor([alphabet[character] for character in text]), int(len(text) * 0.9)
    shape = {"n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4}
    config = transformers.GPT2Config(
        vocab_size=len(alphabet), activation_function="gelu", **shape, **NO_DROPOUT
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(decay_groups(model), betas=(0.9, 0.99))
    windows = ids[:cut].unfold(0, 65, 1)
    for step in range(2000):
        fall = (1 + math.cos(math.pi * (step - 100) / 1900)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / 101 if step < 100 else 1e-4 + 9e-4 * fall
        train_step(model, optimizer, windows[torch.randint(len(windows), (12,))])

    with torch.no_grad():
        held_out = ids[cut:].unfold(0, 65, 64)
        nats = sum(loss(model, rows).item() * len(rows) for rows in held_out.split(64))
    bytes_per_character = len(text[cut:].encode()) / len(text[cut:])
    return {"val_bits_per_byte": nats / len(held_out) / math.log(2) / bytes_per_character}


def throughput(flags):
    shape = json.loads(flags.shape)
    if shape["positions"] == "learned":
        config = transformers.GPT2Config(vocab_size=50_304, **NO_DROPOUT)
    else:
        config = transformers.Qwen3Config(
            vocab_size=shape["vocab_size"],
            hidden_size=shape["width"],
            intermediate_size=shape["hidden_width"],
            num_hidden_layers=shape["layers"],
            num_attention_heads=shape["heads"],
            num_key_value_heads=shape["heads"],
            head_dim=shape["width"] // shape["heads"],
        )
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows = torch.randint(
        config.vocab_size, (shape["batch_size"], shape["context"] + 1), device=DEVICE
    )
    step = functools.partial(
        train_step,
        model,
        optimizer,
        rows,
        flags.bfloat16,
        torch.compile(loss) if flags.compile else loss,
    )
    times = []
    while len(times) < 3 or sum(times[1:]) < flags.seconds:  # The first compiles.
        started = time.perf_counter()
        step().item()
        times.append(time.perf_counter() - started)
    return {"tokens_per_second": rows[:, 1:].numel() / statistics.median(times[1:])}


def decay_groups(model):
    return [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, 0.1), (False, 0))
    ]


def loss(model, rows):
    logits = model(rows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def train_step(model, optimizer, rows, bfloat16=False, loss=loss):
    with torch.autocast(rows.device.type, torch.bfloat16, enabled=bfloat16):
        value = loss(model, rows)
    value.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return value.detach()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = {job.__name__: job for job in (race, throughput)}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--text")
    parser.add_argument("--shape")
    parser.add_argument("--seconds", type=int)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    flags = parser.parse_args()
    torch.manual_seed(0)
    print(json.dumps(jobs[flags.job](flags)))
