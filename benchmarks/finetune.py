"""LoRA on every block matrix against transformers with PEFT: the same tokens, once through."""

import argparse
import json
import sys
import tempfile
import time

from measure import quillax, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="A JSON array of conversations.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--limit", type=int, default=256)
parser.add_argument("--rank", type=int, default=16)
parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16], help="The peer's.")
parser.add_argument(
    "--precision", choices=["float32", "bfloat16"], default="float32", help="Both sides'."
)
parser.add_argument("--torch-python", default=sys.executable, help="Has transformers and peft.")
parser.add_argument("--as-peer", metavar="EXAMPLES", help=argparse.SUPPRESS)
flags = parser.parse_args()

if flags.as_peer:
    import peft
    import torch
    import transformers

    with open(flags.as_peer) as file:  # Sorted by length, which leaves almost no padding.
        found, size = sorted(json.load(file), key=lambda each: len(each[0])), flags.batch_sizes[0]
    base = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=flags.precision)
    lora = peft.LoraConfig(r=flags.rank, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base, lora).train()
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, started = torch.optim.AdamW(trainable, 5e-4, fused=True), time.perf_counter()
    for start in range(0, len(found), size):
        ids, scored = (
            torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, column)], batch_first=True)
            for column in zip(*found[start : start + size], strict=True)
        )
        model(ids, labels=ids.where(scored, -100), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(json.dumps({"seconds": time.perf_counter() - started}))
    sys.exit()

from quillax import DataConfig, load_tokenizer  # noqa: E402
from quillax.chat.chat_template import with_template  # noqa: E402
from quillax.chat.replies import examples  # noqa: E402
from quillax.data.reading.conversations import read_conversations  # noqa: E402
from quillax.data.storage.preparation import text_files  # noqa: E402

with tempfile.TemporaryDirectory() as scratch, open(flags.data, encoding="utf-8") as source:
    data, encoded = f"{scratch}/data.json", f"{scratch}/encoded.json"
    with open(data, "w") as file:
        json.dump(json.load(source)[: flags.limit], file)
    tokenizer = with_template(load_tokenizer(f"hf:{flags.model}"), trains_embeddings=False)
    chats = read_conversations(text_files([data])[0], DataConfig())
    with open(encoded, "w") as file:
        rows = [row for _, chat in chats for row in examples(tokenizer, chat.messages, 4096)]
        json.dump(rows, file)

    settings = ["--lora-rank", flags.rank, "--data", data, "--data.validation=0"]
    settings += ["--train.precision", flags.precision]
    ours = quillax("finetune", "--from", f"hf:{flags.model}", *settings)
    seconds = ours["tokens"] / ours["tokens_per_second"]
    runs = {"Quillax": (seconds, ours)}
    for size in flags.batch_sizes:
        peer = run(flags.torch_python, *sys.argv, "--as-peer", encoded, "--batch-sizes", size)
        runs[f"PEFT, batch {size}"] = peer["seconds"], peer

for name, (steps, whole) in runs.items():
    print(
        f"{name}: {steps:.1f} s of steps ({steps / seconds:.2f} x), {whole.seconds:.1f} s in all "
        f"({whole.seconds / ours.seconds:.2f} x), {whole.peak_megabytes:,.0f} MB"
    )
