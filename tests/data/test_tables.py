import csv
import io
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quillax import DataConfig, InputError
from quillax.common import text
from quillax.data.reading.documents import read_rows
from quillax.data.reading.sources import find
from tests.data.helpers import prepare, read, write_jsonl

TEXTS = ["First, with a comma; and more.", 'Second, with "quotes"\nand two lines.', "第三", "NA"]
ROWS = [["id", "text"], *([str(n), each] for n, each in enumerate(TEXTS))]


def table(rows=ROWS, **dialect):
    csv.writer(out := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


CLEAN, BODY = table(), table(ROWS[1:])
TABLES = {
    "clean.csv": CLEAN,
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "commas.TSV": CLEAN,
    "semicolons.csv": table(delimiter=";"),
    "bars.csv": table(delimiter="|"),
    "all in quotes.csv": table(quoting=csv.QUOTE_ALL),
    "excel.csv": "\ufeff" + table(lineterminator="\r\n"),
    "excel, tab delimited.txt": table(delimiter="\t", lineterminator="\r\n"),
    "converted to crlf.csv": CLEAN.replace("\n", "\r\n"),
    "converted to cr.csv": CLEAN.replace("\n", "\r"),
    "no final newline.csv": CLEAN.rstrip(),
    "sep line.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "My texts,\n,\n" + CLEAN,
    "comments.csv": "# Exported: today, at noon\n# By: me\n" + CLEAN,
    "two header rows.csv": "Values,\n" + CLEAN,
    "header spelled loosely.csv": "ID , Text \n" + BODY,
    "spaces after commas.csv": "id, text\n" + "".join("1, " + table([[each]]) for each in TEXTS),
    "blank rows.csv": "\nid,text\n   \n,\n" + BODY + ",\n,\n\n",
    "empty last column.csv": table([[*row, ""] for row in ROWS]),
    "totals.csv": table([["text", "score"], *([each, 1.5] for each in TEXTS), ["Total", 6]]),
    "pandas index.csv": ",text\n" + BODY,
    "one column.csv": table([row[1:] for row in ROWS]),
    "one column, from a semicolon locale.csv": table([row[1:] for row in ROWS], delimiter=";"),
    "joined with cat.csv": table(ROWS[:3]) + "\ufeff" + table(ROWS[:1] + ROWS[3:]),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_table_gives_the_tokens_of_its_records(tmp_path, name, encoding):
    content = TABLES[name].removeprefix("\ufeff") if encoding == "utf-16" else TABLES[name]
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(content.encode(encoding))
    assert read(tmp_path / "in" / name) == TEXTS
    clean = prepare(tmp_path / "clean", write_jsonl(tmp_path / "clean.jsonl", TEXTS))
    assert prepare(tmp_path / "out", tmp_path / "in") == clean


def records(path):
    return [record for _, record in read_rows(find([str(path)]).documents[0], DataConfig())]


@given(
    st.lists(st.lists(st.text('a,;\t"\n \x00春', max_size=5), min_size=2, max_size=2), max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 9),
)
def test_what_the_csv_module_writes_is_read_back(rows, delimiter, end, chunk):
    rows = [[first, second, "x"] for first, second in rows]
    names = ["prompt", "completion", "other"]
    content = table([names, *rows], delimiter=delimiter, lineterminator=end)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(text, "_READ_BYTES", chunk):
        (path := Path(folder) / "a.csv").write_bytes(content.encode())
        assert records(path) == [dict(zip(names, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello," he said.', 'He said "no"', '"Yes"'],
        ["plain", '"It never closes', "on this line", 'but on this."', "last"],
        ['"It never closes', "at all"],
    ],
)
def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{each}\n" for each in texts))
    assert read(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize("text", ["if a:\n\treturn", "two\nlines"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_quoted_tsv_whose_lines_look_like_rows(tmp_path, text, first):
    rows = [row[first:] for row in (["id", "text"], [1, text], [2, "b"])]
    (tmp_path / "a.tsv").write_text(table(rows, delimiter="\t"))
    assert read(tmp_path / "a.tsv") == [text, "b"]


def test_a_cell_is_kept_whole(tmp_path):
    texts = ["    indented\n", "x" * 200_000, "a\r\nb", "007", "null"]
    (tmp_path / "a.csv").write_bytes(table([["id", "Body"], *enumerate(texts)]).encode())
    assert read(tmp_path / "a.csv", text_key="Body") == texts


BAD_TABLES = {
    "cut in a quote.csv": (CLEAN[: CLEAN.index("and two")], "line 3: malformed or truncated"),
    "cut in a quote.tsv": ('id\ttext\n1\t"a ""b"""\n2\t"c', "line 3: malformed or truncated"),
    "unquoted comma.csv": ("id,text\n1,a\n2,b, c\n", "line 3: 3 cells, but the header has 2"),
    "unquoted break.csv": ("text,id\na,1\nb\nc,2\n", "line 3: 1 cells"),
    "backslashes.csv": ('id,text\n1,"a \\"b\\" c"\n', "line 2: malformed"),
    "twice.csv": ("text,text\na,b\n", "two columns named 'text'"),
    "no header.csv": (BODY, "no field 'text'"),
    "a value is the key.csv": (",body,type\n0,a,text\n1,b,code\n", "found: '', 'body', 'type'"),
    "header only.csv": ("id,text\n", "is empty"),
    "empty.csv": ("", "is empty"),
}


@pytest.mark.parametrize("name", BAD_TABLES)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, name):
    content, message = BAD_TABLES[name]
    (tmp_path / name).write_text(content, "utf-8")
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_a_table_among_other_documents_is_read_if_it_has_the_column(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("story")
    (tmp_path / "b.csv").write_text("id,text\n1,row\n")
    (tmp_path / "catalogue.csv").write_text("file,year\na.txt,1900\n")
    assert read(tmp_path) == ["story", "row"]
    assert "catalogue.csv: it has no column 'text'" in capsys.readouterr().err


def test_nan_is_blank(tmp_path):
    import pyarrow.feather
    import pyarrow.parquet

    blank = {"input": float("nan"), "turns": [{"weight": float("nan")}]}
    (tmp_path / "a.jsonl").write_text('{"input": NaN, "turns": [{"weight": NaN}]}')
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([blank]), tmp_path / "a.parquet")
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist([blank]), tmp_path / "a.feather")
    for path in tmp_path.iterdir():
        assert records(path) == [{"input": None, "turns": [{"weight": None}]}]
    assert read(write_jsonl(tmp_path / "b.jsonl", ["a", float("nan")])) == ["a"]
