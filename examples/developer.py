"""Fine-tune a pretrained model, score it, complete a file of prompts, and serve it.

    python examples/developer.py chats.jsonl piqa.jsonl prompts.jsonl runs/assistant

It needs the `openai` package.
"""

import argparse
import contextlib
import subprocess
import time
from pathlib import Path

import openai

import quillax

parser = argparse.ArgumentParser(description=__doc__)
for name in "chats", "task", "prompts", "out":
    parser.add_argument(name, type=Path)
parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--port", default="8000")
flags = parser.parse_args()
run = flags.out / "run"

changes = {
    "data": {"paths": flags.chats},
    "model": {"lora_rank": 16},
    "train": {"steps": flags.steps},
}
config = quillax.finetuning(flags.model, run, changes)
print("held-out loss:", quillax.Trainer(config, run, from_model=flags.model).fit().val_loss)
print("accuracy:", quillax.load(run).evaluate_task(flags.task, limit=100).accuracy)

# If this is interrupted, the same command carries on from the last result.
files = "--input", flags.prompts, "--output", flags.out / "results.jsonl"
subprocess.run(["quillax", "generate", run, *files, "--max-tokens", "64"], check=True)

client = openai.OpenAI(base_url=f"http://127.0.0.1:{flags.port}/v1", api_key="none", max_retries=0)
with subprocess.Popen(["quillax", "serve", run, "--port", flags.port]) as server:
    try:
        models = None
        while models is None and server.poll() is None:
            time.sleep(0.2)
            with contextlib.suppress(openai.APIConnectionError):
                models = client.models.list()
        question = [{"role": "user", "content": "Name a colour."}]
        reply = client.chat.completions.create(model="run", messages=question, temperature=0)
        print("reply:", ascii(reply.choices[0].message.content))
    finally:
        server.terminate()
