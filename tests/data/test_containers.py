import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pyarrow
import pyarrow.feather
import pytest

from quillax import InputError
from quillax.data.reading import unpacking
from quillax.data.reading.formats import SourceFile
from tests.data.helpers import jsonl, prepare, read, write_jsonl
from tests.data.test_documents import HALVES, LINES, TEXTS, parquet, zstd

WHOLE = LINES.encode()
TABLE = pyarrow.table({"id": range(len(TEXTS)), "text": TEXTS})


def arrow_stream():
    with pyarrow.ipc.new_stream(sink := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=2)
    return sink.getvalue()


def feather():
    pyarrow.feather.write_feather(TABLE, sink := io.BytesIO(), chunksize=3)
    return sink.getvalue()


def tar(members, mode="w:gz"):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return sink.getvalue()


def zipped(members):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


def zstd_long(content):
    """One raw block, in a frame that asks for the 2 GiB window of `zstd --long=31`."""
    return b"\x28\xb5\x2f\xfd\x00\xa8" + (len(content) << 3 | 1).to_bytes(3, "little") + content


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0xFF]) + content[at:][1:]


FILES = {
    "stream.arrow": arrow_stream(),
    "file.arrow": feather(),
    "a.feather": feather(),
    "a.arrow.gz": gzip.compress(arrow_stream()),
    "a.jsonl.xz": lzma.compress(WHOLE),
    "padded streams.jsonl.xz": b"".join(lzma.compress(half) + bytes(8) for half in HALVES),
    "padded.jsonl.gz": gzip.compress(WHOLE) + bytes(512),
    "a.jsonl.lzma": lzma.compress(WHOLE, lzma.FORMAT_ALONE),
    "two streams.jsonl.bz2": b"".join(map(bz2.compress, HALVES)),
    "long.jsonl.zst": zstd_long(WHOLE),
    "from pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstd(WHOLE),
    "a.jsonl.lz4": pyarrow.compress(WHOLE, "lz4", asbytes=True),
    "a.jsonl.br": pyarrow.compress(WHOLE, "brotli", asbytes=True),
    "compressed in secret.jsonl": gzip.compress(WHOLE),
    "a.parquet.gz": gzip.compress(parquet(TEXTS)),
    "from pandas.parquet.gzip": parquet(TEXTS, compression="gzip"),
    "shard.jsonl.00": WHOLE,
    "shard.jsonl.aa.gz": gzip.compress(WHOLE),
    "shard.jsonl.zst.1": zstd(WHOLE),
    "shard.jsonl-00000-of-00001": WHOLE,
    "a.jsonl.zip": zipped({"a.jsonl": WHOLE, "__MACOSX/._a.jsonl": b"\0"}),
    "a.jsonl.tar.xz": tar({"a.jsonl": WHOLE}, "w:xz"),
}
NAMED_FILES = {
    "corpus.tar.gz": tar({"corpus/._a.jsonl": b"\0", "corpus/a.jsonl": WHOLE}),
    "corpus.tgz": tar({"a.parquet": parquet(TEXTS)}),
    "corpus.tar": tar({"a.jsonl": WHOLE}, "w"),
    "corpus.zip": zipped({"a.arrow": arrow_stream()}),
    "nested.tar": tar({"a.jsonl.gz": gzip.compress(WHOLE)}, "w"),
    "xaa": WHOLE,
    "download": gzip.compress(WHOLE),
    "part-0": parquet(TEXTS),
    "a.jsonl.bak": WHOLE,
}


@pytest.mark.parametrize("name", FILES | NAMED_FILES)
def test_a_packed_file_gives_the_clean_files_tokens(tmp_path, name):
    (tmp_path / "in").mkdir()
    (path := tmp_path / "in" / name).write_bytes((FILES | NAMED_FILES)[name])
    assert read(path) == TEXTS
    clean = prepare(tmp_path / "clean", write_jsonl(tmp_path / "clean.jsonl", TEXTS))
    assert prepare(tmp_path / "out", path.parent if name in FILES else path) == clean


def test_shards_are_read_once_beside_the_file_that_they_came_from(tmp_path):
    for number, half in enumerate(HALVES):
        (tmp_path / f"all.jsonl.{number:02}").write_bytes(half)
    assert read(tmp_path) == read(f"{tmp_path}/all.jsonl.*") == TEXTS
    (tmp_path / "all.jsonl").write_bytes(WHOLE)
    assert read(tmp_path) == TEXTS


TWO_STREAMS = lzma.compress(HALVES[0]), lzma.compress(HALVES[1])
BAD_FILES = {
    "two.tar.gz": (tar({"a.txt": b"a", "b.txt": b"b"}), "several files. Unpack"),
    "two.zip": (zipped({"a.txt": b"a", "b.txt": b"b"}), "several files. Unpack"),
    "book.xlsx": (zipped({"[Content_Types].xml": b"", "xl/a.xml": b""}), "Save it as CSV"),
    "cut.tar.gz": (tar({"a.jsonl": WHOLE})[:-4], "Truncated"),
    "cut.tar": (tar({"a.jsonl": WHOLE}, "w")[:2000], "damaged or truncated"),
    "cut.jsonl.zip": (zipped({"a.jsonl": WHOLE})[:-30], "damaged or truncated"),
    "cut.jsonl.xz": (lzma.compress(WHOLE)[:-4], "Truncated"),
    "second stream.jsonl.xz": (TWO_STREAMS[0] + flipped(TWO_STREAMS[1], 1), "damaged"),
    "cut.arrow": (arrow_stream()[:-100], "Expected to be able to read"),
    "cut between batches.arrow": (arrow_stream()[:-8], "Arrow"),
    "cut.feather": (feather()[:-9], "truncated Arrow"),
    "cut in a record.jsonl.01": (WHOLE[3:], "line 1.*join the pieces"),
    "a.db": (b"SQLite format 3\0 and text", "binary"),
    "pointer.txt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_what_cannot_be_read_whole_is_refused(tmp_path, name):
    content, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["train.en", "input", "notes.2024", "story.txt.xz"])
def test_text_is_still_text_whatever_its_name(tmp_path, name):
    story = "text, and then more of it\n{a}\n"
    (tmp_path / name).write_bytes(lzma.compress(story.encode()) if "xz" in name else story.encode())
    assert read(tmp_path / name) == [story]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd])
def test_streams_are_joined_wherever_the_buffers_end(tmp_path, monkeypatch, compress):
    (tmp_path / "a").write_bytes(b"".join(map(compress, [b"x" * 5000, b"", WHOLE])))
    file = SourceFile(str(tmp_path / "a"), 0)
    for size in range(16, 80):
        monkeypatch.setattr(unpacking, "_BUFFER_BYTES", size)
        with unpacking.open_content(file) as content:
            assert content.stream.read() == b"x" * 5000 + WHOLE


def test_a_readme_is_not_trained_on_in_place_of_an_archive(tmp_path):
    (tmp_path / "README.md").write_text("Unpack it.")
    (tmp_path / "corpus.tar.gz").write_bytes(tar({"a.txt": b"a", "b.txt": b"b"}))
    with pytest.raises(InputError, match="Unpack any archive"):
        read(tmp_path)


def test_json_lines_are_records_when_joined_or_saved_as_txt(tmp_path):
    joined = tmp_path / "joined.jsonl"
    joined.write_bytes(b"".join(jsonl([text]).encode("utf-8-sig") for text in ("one", "two")))
    assert read(joined) == read(write_jsonl(tmp_path / "a.txt", ["one", "two"])) == ["one", "two"]
    (tmp_path / "b.txt").write_text(prose := '{"id": 1}\nis an object.')
    assert read(tmp_path / "b.txt") == [prose]
