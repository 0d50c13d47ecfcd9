"""What the scripts in this folder share. Each side runs in a process of its own."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

TOY_MODEL = {"layers": 1, "width": 64, "heads": 2, "kv_heads": 2, "context": 64, "vocab_size": 512}


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--torch-python", default=sys.executable, help="Has torch, transformers.")
    parser.add_argument("--toy", action="store_true", help="Tiny sizes, to check the script.")
    return parser


def model_flags(settings):
    return [f"--model.{key.replace('_', '-')}={value}" for key, value in settings.items()]


def run_bench(flags, preset, *options):
    if flags.toy:
        options += (*model_flags(TOY_MODEL), "--data.tokenizer=bytes", "--train.batch-size=2")
    seconds = f"--seconds={0 if flags.toy else 4}"
    return run_quillax("bench", f"--preset={preset}", seconds, *options)


def run_quillax(*arguments):
    return _last_json(sys.executable, "-m", "quillax", *arguments, "--json")


def run_peer(flags, job, **settings):
    script = Path(__file__).with_name("torch_peer.py")
    return _last_json(flags.torch_python, script, job, json.dumps(settings))


def _last_json(*command):
    output = subprocess.check_output(list(map(str, command)), text=True)
    return json.loads(output.splitlines()[-1])
