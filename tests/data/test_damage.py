import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quillax
from quillax import InputError
from quillax.data.batching.batches import Batches
from quillax.data.packed_corpus import open_data
from quillax.data.reading.sources import following_rules
from quillax.data.storage import array_file, scanning
from tests.data.helpers import BYTES, all_tokens, corpus, prepare, read, write_jsonl
from tests.helpers import prose, snapshot, toy_config

STORED = Path(__file__).parents[1] / "stored" / "version-1" / "data"
TEXTS = [f"{n} {prose(100, n)}" for n in range(400)]
IDS = np.random.default_rng(0).integers(0, 128, 2_000_000)


def overwrite(path, at, content):
    """In place, and with the same time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def prepared(tmp_path):
    prepare(tmp_path / "out", write_jsonl(tmp_path / "a.jsonl", TEXTS))
    return tmp_path / "out"


def part(folder, ending):
    return next(folder.glob(f"parts/*.{ending}"))


@pytest.mark.parametrize("damage", ["zeros", "one bit", "swapped blocks"])
def test_damaged_tokens_are_refused_when_they_are_read(prepared, damage):
    stream = corpus(prepared, validation=0).sources[0].tokens
    content = part(prepared, "tokens").read_bytes()
    changes = {
        "zeros": bytes(8192),
        "one bit": bytes([content[8192] ^ 1]),
        "swapped blocks": content[12288:16384] + content[8192:12288],
    }
    overwrite(part(prepared, "tokens"), 8192, changes[damage])
    assert stream.windows(np.array([10]), 50).tobytes() == bytes(
        np.frombuffer(content, "<u2")[10:60].astype(np.int32)
    )
    with pytest.raises(InputError, match=r"\.tokens is damaged.*byte 8,192.*prepare it again"):
        stream.windows(np.array([4090]), 50)


def test_a_damaged_index_cannot_move_the_validation_split(prepared):
    overwrite(part(prepared, "index"), 8, b"\7")
    with pytest.raises(InputError, match=r"\.index is damaged"):
        corpus(prepared)


def test_the_files_of_other_data_do_not_pass(prepared, tmp_path):
    prepare(tmp_path / "other", write_jsonl(tmp_path / "b.jsonl", TEXTS[::-1]))
    for ending in "tokens", "index", "hashes":
        shutil.copy(part(tmp_path / "other", ending), part(prepared, ending))
    with pytest.raises(InputError, match="damaged"):
        read(prepared)


def test_a_batch_reads_as_much_of_a_large_corpus_as_of_a_small_one(tmp_path, monkeypatch):
    def bytes_read(copies):
        prepare(folder := tmp_path / str(copies), write_jsonl(tmp_path / "a.jsonl", TEXTS * copies))
        sizes, pread = [], os.pread
        with monkeypatch.context() as patch:
            patch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
            stream = corpus(folder, validation=0).sources[0].tokens
            stream.windows(np.arange(8) * (len(stream) // 8), 64)
        return sum(sizes)

    assert max(bytes_read(1), bytes_read(100)) <= 8 * 3 * array_file.BLOCK_BYTES


@pytest.mark.parametrize("ending", ["tokens", "index"])
def test_the_first_releases_data_is_held_to_its_checksums(tmp_path, ending):
    shutil.copytree(STORED, tmp_path / "data")
    tokens = all_tokens(corpus(tmp_path / "data", validation=0).sources[0].tokens)
    assert tokens == np.fromfile(part(STORED, "tokens"), "<u2").tolist()
    overwrite(part(tmp_path / "data", ending), 240, bytes(48))
    with pytest.raises(InputError, match=f"damaged: .*{ending} does not"):
        corpus(tmp_path / "data")


def token_corpus(path, **settings):
    return corpus(path, tokenizer="bytes", **settings)


@pytest.fixture
def token_file(tmp_path):
    IDS.astype("<u2").tofile(tmp_path / "train.bin")
    return tmp_path / "train.bin"


def test_one_changed_token_is_noticed_but_a_copy_is_not(token_file, tmp_path):
    before = token_corpus(token_file)
    token_corpus(shutil.copy(token_file, tmp_path / "copy.bin")).check_digests(before.digests)
    overwrite(token_file, 2 * 300_500, b"\xc8")
    with pytest.raises(InputError, match=r"train\.bin is damaged or has changed"):
        all_tokens(before.sources[0].tokens)
    with pytest.raises(InputError, match="damaged or has changed"):
        token_corpus(token_file).check_digests(before.digests)


def test_a_file_too_large_to_scan_is_sampled(token_file, monkeypatch):
    whole = token_corpus(token_file).digests
    monkeypatch.setattr(scanning, "MAX_LOCAL_BYTES", 0)
    token_corpus(token_file).check_digests(whole)
    overwrite(token_file, 2 * 300_000, bytes(len(IDS) * 2 // 1000))
    with pytest.raises(InputError, match="damaged or has changed"):
        token_corpus(token_file).check_digests(whole)


def test_a_run_of_the_first_release_keeps_its_fingerprint_and_refuses_holes(token_file):
    with following_rules(1):
        assert token_corpus(token_file).fingerprint == "8cdcb40e369d4629"
        overwrite(token_file, 2 * 100_000, bytes(500_000))
        with pytest.raises(InputError, match="filled with zeros"):
            token_corpus(token_file)


def test_a_file_truncated_under_a_job_is_an_error(token_file):
    batches = Batches(token_corpus(token_file), toy_config())
    batches.at(1)
    os.truncate(token_file, 0)
    with pytest.raises(InputError, match=r"train\.bin .* truncated"):
        batches.at(10_000)


def test_token_files_are_read_where_the_cache_cannot_be_written(token_file, monkeypatch):
    monkeypatch.setenv("QUILLAX_CACHE", str(token_file / "below a file"))
    assert len(token_corpus(token_file, validation=0).sources[0].tokens) == len(IDS)


WIDE = quillax.Tokenizer.from_tokens("wide", [b"%d" % n for n in range(50_000)])


@given(st.integers(0, 2**32), st.sampled_from(["<u2", "<i4", "<u4", "<i8"]), st.integers(2, 50_000))
def test_ids_of_any_width_are_read_right(tmp_path_factory, seed, dtype, largest):
    from quillax.data.corpus import open_tokens

    ids = np.random.default_rng(seed).integers(0, largest, 1001)
    ids.astype(dtype).tofile(path := tmp_path_factory.mktemp("ids") / "train.bin")
    assert all_tokens(open_tokens([str(path)], quillax.DataConfig(), WIDE)) == ids.tolist()


def test_npy_shards_and_their_splits(tmp_path):
    for split, first in ("train", 0), ("val", 100), ("test", 200):
        np.save(tmp_path / f"web_{split}_000.npy", IDS[first : first + 100].reshape(4, 25))
    opened = token_corpus(tmp_path)
    assert all_tokens(opened.sources[0].tokens) == IDS[:100].tolist()
    assert all_tokens(opened.validation[0].tokens) == IDS[100:200].tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.r_[IDS[:500], 2**16 + 1].astype("<i4").tobytes(), "holds the id 65,537"),
        (np.r_[IDS[:500], -100].astype("<i8").tobytes(), "holds the id -100"),
        (IDS[:500].astype("<i4").tobytes()[:-2], "truncated"),
        (IDS[:500].astype("<f4").tobytes(), f"which the tokenizer {BYTES.name}"),
    ],
    ids=range(4),
)
def test_wide_ids_that_cannot_be_right_are_refused(tmp_path, content, message):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(InputError, match=message):
        token_corpus(tmp_path / "a.bin")


@pytest.mark.parametrize("kind", ["prepared", "token file"])
def test_a_run_does_not_resume_on_zeroed_data(tmp_path, prepared, token_file, kind):
    data = prepared if kind == "prepared" else token_file
    config = toy_config(data, data={"tokenizer": "bytes"})
    quillax.Trainer(config, tmp_path / "run").fit(stop_after=2)
    before = snapshot(tmp_path / "run" / "checkpoints")
    if kind == "prepared":
        overwrite(part(prepared, "tokens"), 4096, bytes(60_000))
    else:  # Between the samples that the fingerprint covers.
        overwrite(token_file, 2 * 100_000, bytes(700_000))
    with pytest.raises(InputError, match="damaged"):
        quillax.Trainer(config, tmp_path / "run").fit()
    assert snapshot(tmp_path / "run" / "checkpoints") == before


def test_token_files_are_hashed_only_if_they_are_to_be_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("QUILLAX_CACHE", str(tmp_path / "cache"))
    (np.arange(5000) % 256).astype("<u2").tofile(tmp_path / "a.bin")
    config = toy_config(tmp_path / "a.bin", data={"tokenizer": "bytes"})
    unverified = open_data(config, verify=False)
    assert not unverified.digests and not (tmp_path / "cache").exists()
    verified = open_data(config)
    assert verified.digests and verified.fingerprint == unverified.fingerprint
