import gzip
import io
import json
import os
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quillax import InputError
from quillax.common import text
from tests.data.helpers import BYTES, jsonl, prepare, read, write_jsonl
from tests.helpers import finish, prose, start

TEXTS = ["第一章 春风\n", 'a "quoted"\u2028line <|endoftext|> <|im_start|>', " ", prose(3000)]
STORY = "第一章\n春风 <|endoftext|>\rend\n"


def parquet(texts, key="text", **options):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.table({"id": range(len(texts)), key: texts}), sink, **options
    )
    return sink.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


LINES = jsonl(TEXTS)
HALVES = jsonl(TEXTS[:2]).encode(), jsonl(TEXTS[2:]).encode()
RECORD_FILES = {
    "clean.jsonl": LINES.encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "crlf and blank lines.jsonl": ("\n" + LINES).replace("\n", "\r\n\r\n").encode(),
    "[1] 数据, no final newline.JSONL": LINES.rstrip().encode(),
    "two members.jsonl.gz": b"".join(map(gzip.compress, HALVES)),
    "two frames.jsonl.zst": b"".join(map(zstd, HALVES)),
    "lines, as c4 has them.json.GZ": gzip.compress(LINES.encode()),
    "array.json": json.dumps(
        [{"text": each, "score": float("nan")} for each in TEXTS], indent=2
    ).encode(),
    "strings.json": json.dumps(TEXTS).encode("utf-16"),
    "empty records.jsonl": jsonl(["", *TEXTS, None]).encode(),
    "table.parquet": parquet([*TEXTS, None], row_group_size=2),
    "dictionary.PARQUET": parquet(pyarrow.array(TEXTS).dictionary_encode()),
}


@pytest.mark.parametrize("name", RECORD_FILES)
def test_records_as_people_save_them(tmp_path, name):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(RECORD_FILES[name])
    assert read(tmp_path / "in" / name) == read(tmp_path / "in") == TEXTS
    clean = prepare(tmp_path / "clean", write_jsonl(tmp_path / "clean.jsonl", TEXTS))
    assert prepare(tmp_path / "out", tmp_path / "in") == clean


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_text_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "story.txt").write_bytes(STORY.replace("\n", newline).encode(encoding))
    with mock.patch.object(text, "_READ_BYTES", 1):  # Every character and CRLF is split.
        assert read(tmp_path / "story.txt", encoding="gbk" if encoding == "gbk" else "utf-8") == [
            STORY
        ]


def test_the_locale_does_not_matter(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "故事.txt").write_text(STORY, "utf-8")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    finish(start("prepare", tmp_path / "out", "--data", tmp_path / "in", env=ascii_locale))
    assert read(tmp_path / "out") == [STORY]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_another_text_key(tmp_path, name):
    content = jsonl(TEXTS, "content").encode() if name == "a.jsonl" else parquet(TEXTS, "content")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=r"Fields found: 'id', 'content'.*--data\.text-key"):
        read(tmp_path / name)
    assert read(tmp_path / name, text_key="content") == TEXTS
    with pytest.raises(InputError, match="text"):
        read(tmp_path / name, text_key="id")


BAD_FILES = {
    "gbk.txt": (b"x" * 2_000_000 + "春".encode("gbk"), "byte offset 2000000. .*--data.encoding"),
    "cut character.txt": ("ab春".encode("utf-8-sig")[:-1], "byte offset 5"),
    "no mark.txt": ("hello".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
    "cut.jsonl": (LINES.encode()[:-20], "line 4: malformed or truncated"),
    "cut in the middle.jsonl": (
        b'{"text": "a"}\n{"text": "b",\n{"text": "c"}',
        "line 2: malformed",
    ),
    "rubbish.jsonl": (b'{"text": "a"}\n\noops\n', "line 3: malformed"),
    "cut.json": (b'[\n{"text": "a"},\n{"text": "b"}', "line 3: .*cut short"),
    "two arrays.json": (b'["a"]\n["b"]', "line 2: text follows"),
    "number.jsonl": (b'{"text": 5}', "line 1: expected text"),
    "deep.jsonl": (b'{"text": "a", "b": ' + b"[" * 200 + b"]" * 200 + b"}", "more than 200 levels"),
    "deeper.jsonl": (b'{"a":' * 1_000_000, "more than 200 levels"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-4], "Truncated"),
    "cut.jsonl.zst": (zstd(LINES.encode())[:-4], "Truncated"),
    "not compressed.jsonl.gz": (LINES.encode(), "incorrect header"),
    "cut.parquet": (parquet(TEXTS)[:-9], "truncated Parquet"),
    "empty.parquet": (b"", "truncated Parquet"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_place(tmp_path, name):
    content, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        prepare(tmp_path / "out", tmp_path / name)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_an_endless_record_is_refused_at_the_limit():
    def endless():
        yield '{"text": "'
        for _ in range(text.MAX_RECORD_CHARACTERS // 2**20 + 1):
            yield "a" * 2**20
        pytest.fail("read past the limit")

    with pytest.raises(InputError, match="line 1: a record is longer than"):
        list(text.json_records(endless(), "endless"))


values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(st.lists(st.fixed_dictionaries({"a": values}), max_size=5), st.integers(1, 9), st.booleans())
def test_json_is_read_the_same_however_it_is_chunked(records, size, as_array):
    whole = json.dumps(records, indent=1) if as_array else "\n".join(map(json.dumps, records))
    chunks = (whole[at : at + size] for at in range(0, len(whole), size))
    found = list(text.json_records(chunks, "name"))
    assert [record for _, record in found] == records
    assert all(whole.split("\n")[line - 1].lstrip().startswith("{") for line, _ in found)


def test_half_a_surrogate_pair_reads_as_tiktoken_reads_it(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a\\ud83d b \\ud83d\\ude42"}')
    assert read(tmp_path / "a.jsonl") == ["a\ufffd b 🙂"]
    assert BYTES.decode(BYTES.encode("a\ud83d")) == "a\ufffd"


def test_folders_and_globs(tmp_path, capsys):
    names = [
        "b.txt",
        "a/z.py",
        "a/empty.md",
        "c/d/e.TXT",
        "logo.png",
        "firmware.bin",
        ".git/x.txt",
        "notes.foo",
    ]
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text("" if "empty" in name else name)
    write_jsonl(tmp_path / "elsewhere" / "f.jsonl", ["linked"])
    (tmp_path / "in" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in" / "c" / "loop").symlink_to(tmp_path / "in")
    prepare(tmp_path / "in" / "prepared", tmp_path / "in" / "b.txt")

    assert read(tmp_path / "in") == ["a/z.py", "b.txt", "c/d/e.TXT", "linked"]
    notes = capsys.readouterr().err
    assert "Skipped 10 of the files" in notes and "Skipped 1 empty" in notes
    assert read(f"{tmp_path}/in/*.foo", f"{tmp_path}/in/a/**") == ["notes.foo", "a/z.py"]
    with pytest.raises(InputError, match="No file matches"):
        read(f"{tmp_path}/*.nothing")


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe.txt")
    with pytest.raises(InputError, match="pipe"):
        read(tmp_path / "pipe.txt")
    (tmp_path / "real.txt").write_text("real")
    assert read(tmp_path) == ["real"]
