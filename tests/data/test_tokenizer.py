import json
import random
from unittest import mock

import numpy as np
import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tiktoken_ext import openai_public

import quillax
from quillax.cli import main
from quillax.data.corpus import open_tokens
from quillax.data.reading import documents
from quillax.tokenizers.bulk_encoder import BulkEncoder
from quillax.tokenizers.tokenizer import LLAMA3_PATTERN, RESERVED
from quillax.tokenizers.vocabularies import STOCK_SIZES
from tests.data.helpers import BYTES, all_tokens, prepare, read

HARD = [
    *"aAsStT'’ 019٣²\n\n\r\t\x1c\x85\xa0\u3000.,:\"!/_春風。，🙂\u0301é\0ǅʰ",
    "'ll",
    "'RE",
    "  ",
]


def stock(name):
    """A stock vocabulary's pattern and special tokens, without its download."""
    no_ranks = mock.Mock(return_value={})
    loaders = {"load_tiktoken_bpe": no_ranks, "data_gym_to_mergeable_bpe_ranks": no_ranks}
    with mock.patch.multiple(openai_public, **loaders):
        return openai_public.ENCODING_CONSTRUCTORS[name]()


PATTERNS = {"ours": LLAMA3_PATTERN} | {name: stock(name)["pat_str"] for name in STOCK_SIZES}


def revealing(pattern):
    """Every pair of bytes merges, so a word border in the wrong place changes the ids."""
    pairs = [bytes([a, b]) for a in range(256) for b in range(256)]
    random.Random(0).shuffle(pairs)
    tokens = [*BYTES.tokens[:256], *pairs, b""]
    return quillax.Tokenizer("pairs", pattern, tokens, {"<|endoftext|>": len(tokens) - 1})


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text_file):
    path = tmp_path_factory.mktemp("tokenizer") / "words.json"
    assert (
        main(["tokenizer", "train", str(path), "--data", str(text_file), "--vocab-size=3e2"]) == 0
    )
    return path, quillax.load_tokenizer(path)


def test_a_trained_vocabulary_runs_in_tiktoken(trained, text_file):
    path, tokenizer = trained
    ranks = {token: rank for rank, token in enumerate(tokenizer.tokens) if token}
    encoding = tiktoken.Encoding(
        "words",
        pat_str=json.loads(path.read_text())["pattern"],
        mergeable_ranks=ranks,
        special_tokens=tokenizer.special,
        explicit_n_vocab=300,
    )
    text = text_file.read_text("utf-8")
    assert tokenizer.encode(text) == encoding.encode(text)
    assert len(tokenizer.encode(text)) < 0.5 * len(text.encode())
    assert tuple(tokenizer.special) == RESERVED


@given(st.lists(st.text() | st.sampled_from([*HARD, *RESERVED])).map("".join))
def test_any_text_round_trips_and_stays_text(trained, text):
    for tokenizer in trained[1], BYTES:
        assert tokenizer.decode(tokenizer.encode(text)) == text
        assert set(tokenizer.special.values()).isdisjoint(tokenizer.encode(text))


def test_training_overwrites_nothing(trained, text_file):
    config, before = quillax.DataConfig(paths=text_file), trained[0].read_bytes()
    assert quillax.train_tokenizer(trained[0], config, 300).fingerprint == trained[1].fingerprint
    for path in trained[0], text_file:
        with pytest.raises(quillax.InputError, match="already holds something else"):
            quillax.train_tokenizer(path, config, 290)
    assert trained[0].read_bytes() == before


@pytest.mark.parametrize(
    "pattern", sorted({*PATTERNS.values()}), ids=lambda pattern: str(len(pattern))
)
def test_bulk_encoding_and_cutting_change_no_id(tmp_path, pattern, capsys):
    tokenizer, rng = revealing(pattern), random.Random(0)
    texts = ["".join(rng.choices(HARD, k=rng.randint(1, 40))) for _ in range(3000)]
    texts += [f"a{c}a A{c}1 .{c}. {c}" for c in map(chr, range(0xE000, 0x34000, 7))] + ["Aʕ ʕA"]
    texts += [" " * 1_200_000 + "x", "\u3000\n" * 60_000, "ab" * 50_000]
    ids, counts = BulkEncoder(tokenizer, threads=True)([text.encode() for text in texts])
    for text, got in zip(texts, np.split(ids, np.cumsum(counts)[:-1]), strict=True):
        assert got.tolist() == tokenizer.encode(text), ascii(text[:80])
    assert "Encoding with tiktoken" not in capsys.readouterr().err

    long = "".join(texts[:3000]).replace("\r\n", "\n").replace("\r\n", "\n").replace("\r", "\r ")
    (tmp_path / "long.txt").write_bytes(b"go" + long.encode())
    with mock.patch.object(documents, "PIECE_CHARACTERS", 5):
        stream = open_tokens([str(tmp_path / "long.txt")], quillax.DataConfig(), tokenizer)
    assert all_tokens(stream)[1:] == tokenizer.encode("go" + long)


@pytest.mark.parametrize(("size", "width"), [(65_536, "<u2"), (65_537, "<u4")])
def test_the_top_id_fits(tmp_path, size, width):
    tokens = [*revealing(LLAMA3_PATTERN).tokens[: size - 2], b"", b"top"]
    tokenizer = quillax.Tokenizer("wide", LLAMA3_PATTERN, tokens, {"<|endoftext|>": size - 2})
    tokenizer.save(tmp_path / "wide.json")
    (tmp_path / "a.txt").write_text("top")
    prepare(tmp_path / "out", tmp_path / "a.txt", tokenizer=tmp_path / "wide.json")
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["token_type"] == width
    assert np.fromfile(*tmp_path.glob("out/parts/*.tokens"), width).tolist() == [size - 2, size - 1]
    assert read(tmp_path / "out", tokenizer=tokenizer) == ["top"]


@pytest.mark.parametrize("name", STOCK_SIZES)
def test_stock_sizes_are_tiktokens(name):
    definition = stock(name)
    largest = max(definition["special_tokens"].values()) + 1
    assert STOCK_SIZES[name] == definition.get("explicit_n_vocab", largest)


def test_a_stock_vocabulary_is_downloaded_or_explains_itself(monkeypatch):
    ranks = {token: rank for rank, token in enumerate([*BYTES.tokens[:256][::-1], b"hi"])}
    with mock.patch.object(openai_public, "load_tiktoken_bpe", return_value=ranks):
        tokenizer = quillax.load_tokenizer("cl100k_base")
    assert (tokenizer.encode("hi!"), tokenizer.end_of_text) == ([256, 255 - 33], 100_257)

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    monkeypatch.setattr("tiktoken.load.read_file", mock.Mock(side_effect=ConnectionError))
    with pytest.raises(quillax.InputError, match=r"Could not download.*local file"):
        quillax.load_tokenizer("gpt2")


def test_inspect_tokens(trained, text_file, capsys):
    flags = ["--text", "the 風", "--data", str(text_file), "--json"]
    assert main(["inspect", "tokens", str(trained[0]), *flags]) == 0
    shown, text = json.loads(capsys.readouterr().out), text_file.read_text("utf-8")
    assert "".join(shown["pieces"]) == r"the \xe9\xa2\xa8"
    tokens = len(trained[1].encode(text))
    assert shown["sources"][0]["bytes_per_token"] == len(text.encode()) / tokens
    assert shown["sources"][0]["tokens_per_character"] == tokens / len(text)
