"""The PyTorch side: GPT-2 under torch.compile, with flash attention and fused AdamW in bfloat16.

Takes a job's name and its keywords as JSON, and prints one line of JSON.
"""

import json
import statistics
import sys
import time

import numpy
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# On Hopper, cuDNN's flash attention is faster than PyTorch's own.
ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU("tanh"), down)

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1))
        q, k, v = (each.transpose(1, 2) for each in qkv.unbind(2))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT2(nn.Module):
    """Written out, since transformers may build a full attention mask when it is compiled."""

    def __init__(self, layers=12, width=768, heads=12, context=1024, vocab_size=50_304, **_):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        blocks = (Block(width, heads) for _ in range(layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(weight)
            elif name.endswith(("output.weight", "mlp.3.weight")):
                nn.init.normal_(weight, std=0.02 / (2 * layers) ** 0.5)
            elif weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, rows):
        """The mean loss of each row's tokens after its first."""
        ids, targets = rows[:, :-1], rows[:, 1:]
        x = self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        logits = functional.linear(x, self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Trainer:
    def __init__(self, shape):
        self.model = GPT2(**shape).to(DEVICE)
        self.loss = torch.compile(self.model, disable=not ON_GPU)
        self.context = self.model.positions.num_embeddings
        weights = list(self.model.parameters())
        groups = [
            {"params": [each for each in weights if each.ndim == 2], "weight_decay": 0.1},
            {"params": [each for each in weights if each.ndim == 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def step(self, micro_batches, rate):
        for rows in micro_batches:
            with (
                torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU),
                sdpa_kernel(ATTENTION, set_priority=True),
            ):
                loss = self.loss(rows)
            (loss / len(micro_batches)).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def throughput(shape, rows, micro_batches, seconds):
    trainer = Trainer(shape)
    size = micro_batches, rows, trainer.context + 1
    batch = torch.randint(trainer.model.tokens.num_embeddings, size, device=DEVICE)
    step_seconds = median_seconds(lambda: trainer.step(batch, 1e-4).item(), seconds)
    return {"tokens_per_second": batch[..., 1:].numel() / step_seconds}


def timed_run(shape, folder, end_of_text, rows, rate, seconds):
    """Train for so long, or for one epoch if that is less. The rate warms up, then falls to 0."""
    trainer = Trainer(shape)
    train, held_out = (
        torch.from_numpy(numpy.fromfile(f"{folder}/{name}.bin", "uint16")).to(DEVICE).long()
        for name in ("train", "val")
    )
    windows = train.unfold(0, trainer.context + 1, trainer.context)
    order = torch.randperm(len(windows), device=DEVICE)[: len(windows) // rows * rows]
    batches = order.view(-1, 1, rows)
    # At a rate of 0 these steps leave the weights alone.
    step_seconds = median_seconds(lambda: trainer.step(windows[batches[0]], 0.0).item(), 1)
    trainer.optimizer.state.clear()
    steps = min(len(batches), round(seconds / step_seconds))

    started = time.perf_counter()
    for step in range(steps):
        done = (step + 0.5) / steps
        loss = trainer.step(windows[batches[step]], rate * min(done / 0.05, 1, (1 - done) / 0.6))
    loss.item()
    result = {"seconds": time.perf_counter() - started, "tokens": steps * rows * trainer.context}

    # As Quillax scores: each document alone, in windows, after its end-of-text token.
    nats = count = 0
    starts = (held_out == end_of_text).nonzero()[:, 0].tolist()
    with torch.no_grad():
        for document in held_out.tensor_split(starts):
            for at in range(0, len(document) - 1, trainer.context):
                window = document[at : at + trainer.context + 1]
                nats += (len(window) - 1) * trainer.model(window[None]).item()
                count += len(window) - 1
    return result | {"val_loss": nats / count}


def decoding(shape, sequences, prompt, new_tokens, cache):
    """transformers' `generate`. With a static cache it compiles the model into CUDA graphs."""
    import transformers

    names = {"layers": "n_layer", "width": "n_embd", "heads": "n_head"}
    config = transformers.GPT2Config(**{names[key]: shape[key] for key in names if key in shape})
    model = transformers.GPT2LMHeadModel(config).eval()
    model.to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
    prompts = torch.randint(1, 256, (sequences, prompt), device=DEVICE)
    options = {"max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0}

    def generate():
        made = model.generate(prompts, do_sample=False, cache_implementation=cache, **options)
        assert made.cpu().shape == (sequences, prompt + new_tokens)

    return {"tokens_per_second": sequences * new_tokens / median_seconds(generate, 1)}


def median_seconds(work, seconds):
    work()  # Compiles.
    times = []
    while len(times) < 3 or sum(times) < seconds:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


if __name__ == "__main__":
    torch.manual_seed(0)
    jobs = {job.__name__: job for job in (throughput, timed_run, decoding)}
    print(json.dumps(jobs[sys.argv[1]](**json.loads(sys.argv[2]))))
