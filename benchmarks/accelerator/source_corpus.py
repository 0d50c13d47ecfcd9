"""A real corpus that needs no network: the source files of the installed packages."""

import json
import sysconfig
from pathlib import Path

import numpy as np

import quillax
from quillax.data.corpus import open_tokens

SUFFIXES = {".py", ".pyi", ".h", ".hpp", ".cuh"}


def write_corpus(folder, vocab_size, *, is_toy):
    """Write bpe.json, train.bin and val.bin unless they are there, and return the tokenizer."""
    folder = Path(folder)
    if (folder / "val.bin").exists():
        return quillax.load_tokenizer(folder / "bpe.json")
    root = Path(json.__file__).parent if is_toy else Path(sysconfig.get_path("purelib"))
    paths = (path for path in root.rglob("*") if path.suffix in SUFFIXES and path.is_file())
    # The largest files are generated tables.
    distinct = {path.read_text("utf-8", "replace") for path in paths if path.stat().st_size < 2**19}
    texts = sorted(distinct)
    np.random.default_rng(0).shuffle(texts)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "code.jsonl", "w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)

    data = quillax.DataConfig(paths=folder / "code.jsonl")
    tokenizer = quillax.train_tokenizer(folder / "bpe.json", data, vocab_size, 5 * 10**7)
    ids = np.concatenate([*open_tokens(data.paths, data, tokenizer).blocks()]).astype(np.uint16)
    # The held-out part begins with a whole document.
    starts = np.flatnonzero(ids == tokenizer.end_of_text)
    cut = starts[starts < len(ids) - min(2**19, len(ids) // 10)][-1]
    ids[:cut].tofile(folder / "train.bin")
    ids[cut:].tofile(folder / "val.bin")
    return tokenizer


def data_flags(folder):
    files = f"{folder}/train.bin", f"{folder}/val.bin"
    return "--data", *files, f"--data.tokenizer={folder}/bpe.json"
