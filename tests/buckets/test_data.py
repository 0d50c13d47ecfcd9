import json

import numpy as np
import pytest

import quillax
from tests.data.helpers import all_tokens, corpus, documents_in, prepare, read
from tests.data.test_containers import FILES
from tests.data.test_documents import RECORD_FILES, TEXTS
from tests.helpers import finish, losses, start, toy_config


def test_every_format_is_read_from_a_bucket(bucket):
    for name, content in RECORD_FILES.items():
        (bucket / "in" / name).write_bytes(content)
        assert read(f"{bucket}/in/{name}") == TEXTS
    (bucket / "in" / "logo.png").write_bytes(b"\x89PNG")
    assert read(f"{bucket}/in") == TEXTS * len(RECORD_FILES)
    assert read(f"{bucket}/*/two*") == TEXTS * 2


def test_packed_files_and_a_dataset_are_read_from_a_bucket(bucket):
    for name, content in FILES.items():
        (bucket / "in" / "train" / name).write_bytes(content)
    (bucket / "in" / "test.txt").write_text("held out")
    (bucket / "in" / "README.md").write_text("---\npretty_name: Toy\n---\n")
    assert read(f"{bucket}/in") == ["held out"]
    opened = corpus(f"{bucket}/in", validation=0)
    assert documents_in(opened.sources[0].tokens) == TEXTS * len(FILES)


def test_damage_in_a_bucket_is_noticed(bucket, text_file):
    prepare(bucket / "out", text_file)
    (tokens,) = (bucket / "out" / "parts").glob("*.tokens")
    tokens.write_bytes(tokens.read_bytes()[::-1])
    with pytest.raises(quillax.InputError, match="damaged"):
        read(f"{bucket}/out")


def test_a_changed_object_is_read_again(bucket):
    for text in "one", "two":
        (bucket / "a.txt").write_text(text)
        assert read(f"{bucket}/a.txt") == [text]


def test_shards_prepare_into_a_bucket_and_training_reads_it_there(tmp_path, bucket, text_file):
    (bucket / "a.txt").write_bytes(text_file.read_bytes())
    for index in 1, 0:
        flags = "--data", bucket / "a.txt", "--num-shards=2", f"--shard-index={index}", "--json"
        out, _ = finish(start("prepare", bucket / "out", *flags))
    assert json.loads(out) == vars(prepare(tmp_path / "out", text_file))

    for name, data in ("remote", bucket / "out"), ("local", text_file):
        quillax.Trainer(toy_config(data), tmp_path / name).fit(stop_after=5)
    assert losses(tmp_path / "remote") == losses(tmp_path / "local")


def test_token_files_are_read_in_place(bucket):
    (bucket / "train.bin").write_bytes(np.arange(100, dtype="<u2").tobytes())
    opened = corpus(bucket / "train.bin", tokenizer="bytes", validation=0.1)
    assert all_tokens(opened.sources[0].tokens) == list(range(90))


def test_a_missing_object_or_a_wrong_key_is_bad_input(tmp_path, bucket):
    with pytest.raises(quillax.InputError, match="was not found"):
        read(f"{bucket}/missing.txt")
    (bucket / "a.txt").write_text("text")
    for env in (
        {"AWS_SECRET_ACCESS_KEY": "wrong"},
        {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
    ):
        _, err = finish(start("prepare", tmp_path, "--data", bucket / "a.txt", env=env), 2)
        assert err.startswith("quillax: Cannot read s3://") and len(err.splitlines()) == 1
