import json
import os
import signal
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xxhash

import quillax
from quillax import InputError
from quillax.data.storage import preparation, units
from quillax.data.storage.store import PartWriter
from tests.data.helpers import BYTES, corpus, documents_in, jsonl, prepare, read, write_jsonl
from tests.helpers import finish, prose, snapshot, start, toy_config, wait_until

TEXTS = [f"{n} {prose(n % 90, n)}" for n in range(300)]


@pytest.fixture
def shards(tmp_path, monkeypatch):
    """Ten files, in five units of three parts."""
    for n in range(10):
        write_jsonl(tmp_path / "in" / f"{n}.jsonl", ["", *TEXTS[30 * n : 30 * n + 30]])
    monkeypatch.setattr(preparation, "UNIT_FILES", 2)
    monkeypatch.setattr(units, "PART_DOCUMENTS", 25)
    monkeypatch.setattr(units, "BATCH_PIECES", 7)
    return tmp_path / "in"


def test_the_folder_follows_its_specification(tmp_path, shards):
    result = prepare(tmp_path / "out", shards)
    manifest, texts = json.loads((tmp_path / "out" / "manifest.json").read_text()), []
    for part in manifest["parts"]:
        stem = tmp_path / "out" / "parts" / part["name"]
        tokens = np.fromfile(f"{stem}.tokens", manifest["token_type"]).tolist()
        index = np.fromfile(f"{stem}.index", "<u8").reshape(-1, 3).tolist()
        assert index == sorted(index) and index[0][0] == part["lowest_hash"]
        terms = ((token + 1) * pow(0x9E3779B97F4A7C15, n, 2**64) for n, token in enumerate(tokens))
        assert part["checksum"] == sum(terms) % 2**64
        files = [Path(f"{stem}.{ending}").read_bytes() for ending in ("tokens", "index")]
        blocks = [file[at : at + 4096] for file in files for at in range(0, len(file), 4096)]
        hashes = [xxhash.xxh3_64_intdigest(block) ^ part["checksum"] for block in blocks]
        assert np.fromfile(f"{stem}.hashes", "<u8").tolist() == hashes
        for crc, first, length in sorted(index, key=lambda row: row[1]):
            texts.append(bytes(tokens[first + 1 : first + length]))
            assert (tokens[first], crc) == (256, zlib.crc32(texts[-1]))
    assert (manifest["format_version"], len(manifest["parts"])) == (1, 15)
    assert texts == [text.encode() for text in TEXTS]
    assert (result.documents, result.tokens) == (300, 300 + sum(map(len, texts)))


def test_shards_give_the_data_of_one_process(tmp_path, shards):
    for index in 2, 0:
        assert prepare(tmp_path / "split", shards, shard=(index, 3)).fingerprint is None
        with pytest.raises(InputError, match="not fully prepared"):
            read(tmp_path / "split")
    assert prepare(tmp_path / "split", shards, shard=(1, 3)) == prepare(tmp_path / "one", shards)
    assert [*snapshot(tmp_path / "split").values()] == [*snapshot(tmp_path / "one").values()]


def test_the_fingerprint_follows_the_tokens_alone(tmp_path, shards):
    def of(name, texts):
        return prepare(tmp_path / name, write_jsonl(tmp_path / f"{name}.jsonl", texts)).fingerprint

    assert prepare(tmp_path / "out", shards).fingerprint == of("same", TEXTS)
    assert (
        len({of("a", TEXTS), of("b", TEXTS[::-1]), of("c", [*TEXTS[:-1], TEXTS[-1] + "\0"])}) == 3
    )


def test_an_interrupted_job_redoes_only_what_is_missing(tmp_path, shards):
    def spy(fail_at):
        def finish_part(writer, **options):
            if watched.call_count == fail_at:
                raise KeyboardInterrupt
            return real(writer, **options)

        return mock.patch.object(PartWriter, "finish", autospec=True, side_effect=finish_part)

    real = PartWriter.finish
    with spy(fail_at=6) as watched, pytest.raises(KeyboardInterrupt):
        prepare(tmp_path / "out", shards)
    with spy(fail_at=None) as watched:
        prepare(tmp_path / "out", shards)
    assert watched.call_count == 10
    assert read(tmp_path / "out") == TEXTS


def test_mending_one_file_keeps_the_rest(tmp_path, shards):
    good = (shards / "9.jsonl").read_bytes()
    (shards / "9.jsonl").write_bytes(good[:-5])
    with pytest.raises(InputError, match=r"9\.jsonl, line 31"):
        prepare(tmp_path / "out", shards)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/parts/*.tokens")}
    (shards / "9.jsonl").write_bytes(good)
    prepare(tmp_path / "out", shards)
    after = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/parts/*.tokens")}
    assert (len(after), len(before.items() & after.items())) == (15, 12)
    assert read(tmp_path / "out") == TEXTS


def test_a_killed_job_with_workers_resumes(tmp_path):
    (tmp_path / "in").mkdir()
    for n in range(3):
        (tmp_path / "in" / f"{n}.jsonl").write_text(jsonl([prose(9000, n)]) * 3600, "utf-8")
    command = "prepare", tmp_path / "out", "--data", tmp_path / "in", "--json"
    process = start(*command)
    wait_until(lambda: any(tmp_path.glob("out/parts/*.json")), process)
    process.kill()
    finish(process, -signal.SIGKILL)  # This waits for the workers too, as they hold its pipes.
    assert not (tmp_path / "out" / "manifest.json").exists()

    resumed = json.loads(finish(start(*command))[0])
    with mock.patch.object(units, "FEWEST_BYTES_FOR_WORKERS", 2**60):
        assert resumed == vars(prepare(tmp_path / "alone", tmp_path / "in"))
    assert len(os.listdir(tmp_path / "out" / "parts")) == 12


def test_a_finished_folder_is_never_changed(tmp_path, shards):
    result, before = prepare(tmp_path / "out", shards), snapshot(tmp_path)
    assert prepare(tmp_path / "out", shards) == result
    with pytest.raises(InputError, match="other files or settings"):
        prepare(tmp_path / "out", shards / "0.jsonl")
    with pytest.raises(InputError, match="holds something else"):
        prepare(shards, shards)
    assert snapshot(tmp_path) == before


def test_damage_and_newer_formats_are_refused(tmp_path, shards):
    prepare(tmp_path / "out", shards)
    os.truncate(next(tmp_path.glob("out/parts/*.tokens")), 10)
    with pytest.raises(InputError, match="wrong size"):
        read(tmp_path / "out")
    (tmp_path / "out" / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="newer Quillax"):
        read(tmp_path / "out")


def test_raw_text_is_tokenized_once_until_it_changes(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("one")
    assert read(path) == ["one"]
    with mock.patch.object(preparation, "tokenize_units", side_effect=AssertionError):
        assert read(path) == ["one"]
    written = path.stat()
    while path.stat().st_ctime_ns == written.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert read(path) == ["two"]


def test_prepared_data_brings_its_tokenizer_and_validation(tmp_path, shards, trained_run):
    swapped = quillax.Tokenizer.from_tokens("swapped", BYTES.tokens[:256][::-1])
    swapped.save(tmp_path / "swapped.json")
    held = write_jsonl(tmp_path / "held.jsonl", ["held out"])
    prepare(tmp_path / "out", shards, tokenizer=tmp_path / "swapped.json", validation=held)
    opened = corpus(tmp_path / "out")
    assert documents_in(opened.sources[0].tokens, swapped) == TEXTS
    assert documents_in(opened.validation[0].tokens, swapped) == ["held out"]

    both = r"swapped \(259 tokens.*bytes \(259 tokens"
    with pytest.raises(InputError, match=both):
        quillax.load(trained_run[0]).evaluate(tmp_path / "out")
    config = toy_config(tmp_path / "out", data={"tokenizer": "bytes"})
    with pytest.raises(InputError, match=both):
        quillax.Trainer(config, tmp_path / "run").fit()
