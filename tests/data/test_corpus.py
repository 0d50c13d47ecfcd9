import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quillax
from quillax import InputError
from quillax.data.storage import units
from tests.data.helpers import BYTES, all_tokens, corpus, documents_in, prepare, write_jsonl
from tests.helpers import prose, toy_config


def both_sides(*paths, **settings):
    opened = corpus(*paths, **settings)
    return [
        documents_in(side[0].tokens, opened.tokenizer)
        for side in (opened.sources, opened.validation)
    ]


def test_one_document_gives_its_tail(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 89 + "春" + "b" * 8, "utf-8")
    assert both_sides(tmp_path / "a.txt", validation=0.2) == [
        ["a" * 80],
        ["a" * 9 + "春" + "b" * 8],
    ]
    assert both_sides(tmp_path / "a.txt", validation=0.1) == [["a" * 89 + "春"], ["b" * 8]]


def test_a_few_long_documents_each_give_their_tail(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a" * 1000, "b" * 3000])
    assert both_sides(path, validation=0.1) == [["a" * 900, "b" * 2700], ["a" * 100, "b" * 300]]


def test_many_documents_are_held_out_whole_wherever_they_lie(tmp_path, monkeypatch):
    texts = [f"{n} {prose(50, n)}" for n in range(2000)] * 2
    train, held = both_sides(write_jsonl(tmp_path / "a.jsonl", texts), validation=0.1)
    assert sorted(train + held) == sorted(texts)
    assert set(train).isdisjoint(held)
    assert len(held) == pytest.approx(400, rel=0.1)

    monkeypatch.setattr(units, "PART_DOCUMENTS", 300)
    reordered = both_sides(write_jsonl(tmp_path / "b.jsonl", texts[::-1]), validation=0.1)[1]
    assert set(reordered) == set(held)


def test_a_validation_file_inside_the_data_folder_is_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "in" / "train.jsonl", ["seen"])
    held = write_jsonl(tmp_path / "in" / "val.jsonl", ["unseen"])
    prepare(tmp_path / "out", tmp_path / "in", validation=held)
    assert both_sides(tmp_path / "in", validation=held) == [["seen"], ["unseen"]]
    assert both_sides(tmp_path / "out") == [["seen"], ["unseen"]]


def test_the_default_is_capped(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", (f"{n:01000}" for n in range(12_000)))
    assert len(corpus(path).validation[0].tokens) == pytest.approx(2**18, rel=0.01)


@given(
    st.lists(st.text("ab春", min_size=1, max_size=60), min_size=1, max_size=30),
    st.floats(0.05, 0.9),
)
def test_every_character_lands_on_one_side(texts, fraction):
    with tempfile.TemporaryDirectory() as folder:
        try:
            train, held = both_sides(
                write_jsonl(Path(folder) / "a.jsonl", texts), validation=fraction
            )
        except InputError as error:
            assert "leaves 0 for validation" in str(error) and len("".join(texts)) < 20 * len(texts)
            return
    assert sorted("".join(train + held)) == sorted("".join(texts))


@pytest.mark.parametrize("size", [10, 32, 33])
def test_a_short_validation_text_is_scored_in_full(tmp_path, text_file, size):
    (tmp_path / "held.txt").write_text("x" * size)
    config = toy_config(text_file, data={"validation": tmp_path / "held.txt"})
    result = quillax.Trainer(config, tmp_path / "run").fit(stop_after=2)
    score = quillax.load(tmp_path / "run", "float32").evaluate(tmp_path / "held.txt")
    assert (score.tokens, score.loss) == (size, pytest.approx(result.val_loss, 1e-5))


IDS = np.random.default_rng(0).integers(0, 128, 1000)


def llmc(magic, dtype, count=1000):
    return np.r_[magic, 1, count, [0] * 253].astype("<i4").tobytes() + IDS.astype(dtype).tobytes()


@pytest.mark.parametrize(
    "content",
    [IDS.astype("<u2").tobytes(), llmc(20240520, "<u2"), llmc(20240801, "<u4")],
    ids=["nanoGPT", "llm.c", "llm.c with Llama 3"],
)
def test_token_files_are_used_as_they_are(tmp_path, content):
    (tmp_path / "train.bin").write_bytes(content)
    opened = corpus(tmp_path / "train.bin", tokenizer="bytes", validation=0.1)
    assert all_tokens(opened.sources[0].tokens) == IDS[:900].tolist()
    assert all_tokens(opened.validation[0].tokens) == IDS[900:].tolist()

    # The folder that nanoGPT's own script leaves.
    np.array([1, 2, 3], "<u2").tofile(tmp_path / "val.bin")
    (tmp_path / "input.txt").write_text("the text of both")
    opened = corpus(tmp_path, tokenizer="bytes")
    assert all_tokens(opened.sources[0].tokens) == IDS.tolist()
    assert all_tokens(opened.validation[0].tokens) == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "tokenizer", "message"),
    [
        (b"\1\0" * 50, None, "does not say which tokenizer"),
        (b"\1\0" * 50 + b"\1", "bytes", "truncated"),
        (b"", "bytes", "empty"),
        (llmc(20240520, "<u2", 1001), "bytes", "truncated"),
        (np.array([1, BYTES.vocab_size], "<u2").tobytes(), "bytes", "holds the id 259"),
    ],
    ids=range(5),
)
def test_bad_token_files(tmp_path, content, tokenizer, message):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(InputError, match=message):
        corpus(tmp_path / "a.bin", tokenizer=tokenizer)
