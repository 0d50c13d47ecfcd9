import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from quillax import InputError
from quillax.data.reading.sources import following_rules
from tests.data.helpers import corpus, documents_in, prepare, read, write_jsonl

CARD = "---\npretty_name: Toy\n---\n# A dataset\n"


def make(folder, *names, **contents):
    """Files that each hold one document, which is the file's name."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        table = pyarrow.table({"text": [name]})
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(table, path)
        elif name.endswith(".arrow"):
            with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
                writer.write_table(table)
        elif name.endswith("state.json"):
            path.write_text(json.dumps({"_data_files": [{"filename": SHARD}]}))
        elif name.endswith(".jsonl"):
            write_jsonl(path, [name])
        elif name.endswith(".csv"):
            path.write_text(f"text\n{name}\n")
        else:
            path.write_text(contents.get("card", name) if name == "README.md" else name)
    return folder


def sides(*paths, **settings):
    opened = corpus(*paths, **settings)
    return [documents_in(side[0].tokens) for side in (opened.sources, opened.validation) if side]


def hub(split, folder="data"):
    return f"{folder}/{split}-00000-of-00001.parquet"


def saved(folder):
    return [f"{folder}/{name}" for name in ("dataset_info.json", "state.json", "cache-1a.arrow")]


SHARD = "data-00000-of-00001.arrow"
# Files to train on, to validate on, and to leave out.
DATASETS = {
    "hub": ([hub("train")], [hub("validation")], ["README.md", hub("test"), hub("unsupervised")]),
    "save_to_disk": (
        [f"train/{SHARD}"],
        [f"validation/{SHARD}"],
        ["dataset_dict.json", f"test/{SHARD}", f"other/{SHARD}", "train/data-00001-of-00002.arrow"]
        + [name for split in ("train", "validation", "test", "other") for name in saved(split)],
    ),
    "plain files": (["train.csv"], ["dev.csv"], ["test.csv", "all.csv", "get.py", "LICENSE.txt"]),
    "text": (["wiki.train.txt"], ["wiki.valid.txt"], ["wiki.test.txt", "README.md"]),
    "folders": (["train/a.txt", "train/test.txt"], ["val/a.txt"], ["test/a.txt"]),
    "unnamed shards": (["00.jsonl", "01.jsonl"], ["val.jsonl"], ["test.jsonl"]),
    "beside other data": (
        ["books/a.txt", "web/a.jsonl", hub("train", "wiki/data")],
        [hub("validation", "wiki/data")],
        ["wiki/README.md", hub("test", "wiki/data")],
    ),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_folder_is_trained_and_validated_on_its_splits(tmp_path, name, capsys):
    train, validation, others = DATASETS[name]
    folder = make(tmp_path / "in", *train, *validation, *others)
    assert sides(folder) == [train, validation]
    note = capsys.readouterr().err
    assert train[0] in note and validation[0] in note and f"Left out: {min(others)}" in note

    prepare(tmp_path / "out", folder)
    assert sides(tmp_path / "out") == sides(folder, validation=folder) == [train, validation]
    assert sides(folder, validation=0) == [train]
    assert read(folder) == validation  # As `eval` reads it.


@pytest.mark.parametrize(
    "names",
    [
        ["README.md", "src/a.py", "test/data.txt", "test/test_a.py", "train.py"],
        ["README.md", "emma.txt", "test-of-time.txt", "the-train.txt"],
        ["dev-forum.jsonl", "news.jsonl"],
        ["test.jsonl"],
    ],
)
def test_an_ordinary_folder_is_read_whole(tmp_path, names):
    assert sides(make(tmp_path, *names), validation=0) == [names]


def test_a_single_saved_dataset_is_its_listed_shards(tmp_path):
    make(tmp_path, f"a/{SHARD}", *saved("a"))
    assert sides(tmp_path / "a", validation=0) == [[f"a/{SHARD}"]]
    (tmp_path / "a" / SHARD).unlink()
    with pytest.raises(InputError, match=f"lists {SHARD}, which is missing"):
        corpus(tmp_path / "a")


def test_the_card_says_which_files_are_which(tmp_path):
    card = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/a*"}
  - {split: validation, path: [en/train.jsonl]}
- config_name: fr
  data_dir: fr
---"""
    make(tmp_path, "README.md", "en/a.jsonl", "en/b.jsonl", "en/train.jsonl", card=card)
    assert sides(tmp_path) == [["en/a.jsonl"], ["en/train.jsonl"]]
    make(tmp_path, "fr/train.jsonl", "fr/val.jsonl")
    with pytest.raises(InputError, match=r"2 configurations.*en, fr"):
        corpus(tmp_path)
    make(tmp_path, "README.md", card=card.replace("data_dir", "default: true\n  data_dir"))
    assert sides(tmp_path) == [["fr/train.jsonl"], ["fr/val.jsonl"]]


def test_held_out_splits_alone_are_not_trained_on(tmp_path):
    make(tmp_path, "README.md", hub("validation"), hub("test"), card=CARD)
    with pytest.raises(InputError, match="no train split"):
        corpus(tmp_path)


def test_a_run_of_the_first_release_keeps_the_files_that_it_read(tmp_path):
    names = ["README.md", hub("test"), hub("train")]
    make(tmp_path, *names, "a.csv")
    with following_rules(1):
        assert sides(tmp_path, tmp_path / "a.csv", validation=0) == [[*names, "text\na.csv\n"]]


@pytest.mark.parametrize(
    ("name", "pattern", "by_shell"),
    [
        ("hub", "data/*.parquet", False),
        ("hub", "data/*.parquet", True),
        ("hub", "*", True),
        ("save_to_disk", "*", False),
        ("save_to_disk", "*", True),
        ("save_to_disk", "[tv]*/data-00000-*", True),
        ("text", "*", False),
        ("folders", "**/*.txt", False),
        ("unnamed shards", "*.jsonl", False),
    ],
)
def test_a_glob_keeps_a_datasets_splits_apart(tmp_path, name, pattern, by_shell):
    train, validation, others = DATASETS[name]
    folder = make(tmp_path, *train, *validation, *others)
    paths = sorted(folder.glob(pattern)) if by_shell else [folder / pattern]
    assert sides(*paths) == [train, validation]
    assert read(*paths) == validation


def test_a_glob_of_token_files_leaves_the_test_split_out(tmp_path):
    for name in "train", "val", "test":
        np.array([256, *name.encode()], "<u2").tofile(tmp_path / f"{name}.bin")
    for paths in [tmp_path / "*.bin"], sorted(tmp_path.iterdir()):
        assert sides(*paths, tokenizer="bytes") == [["train"], ["val"]]


def test_files_that_are_named_or_of_one_split_are_all_read(tmp_path):
    names = ["train.jsonl", "test.jsonl"]
    make(tmp_path, *names, hub("test"), hub("train"))
    assert sides(*(tmp_path / name for name in names), validation=0) == [names]
    assert sides(tmp_path / "data/test-*", validation=0) == [[hub("test")]]


def test_a_glob_is_judged_by_its_own_matches_alone(tmp_path):
    names = ["dev/a.txt", "dev/b.txt", "train/a.txt", hub("test"), hub("train")]
    make(tmp_path, *names)
    globs = "dev/*.txt", "train/*.txt", "data/test-*", "data/train-*"
    assert sides(*(tmp_path / each for each in globs), validation=0) == [names]


def test_copies_are_read_once_and_rotated_logs_whole(tmp_path):
    whole = write_jsonl(tmp_path / "a.jsonl", ["one", "two"]).read_bytes()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(whole))
    for number, line in enumerate(whole.splitlines(keepends=True)):
        (tmp_path / f"a.jsonl.0{number}").write_bytes(line)
    write_jsonl(tmp_path / "log.jsonl", ["today"])
    write_jsonl(tmp_path / "log.jsonl.1", ["yesterday"])
    assert read(tmp_path) == ["one", "two", "today", "yesterday"]
