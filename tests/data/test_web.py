import functools
import http.server
import threading

import pytest

import quillax
from quillax.cli import main
from tests.data.helpers import read
from tests.data.test_documents import RECORD_FILES, TEXTS
from tests.helpers import snapshot, toy_config


class Handler(http.server.SimpleHTTPRequestHandler):
    """Like many plain servers, it cannot send a range."""

    def copyfile(self, source, destination):
        content = source.read()
        destination.write(content[: len(content) // 2] if "dropped" in self.path else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    handler = functools.partial(Handler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield tmp_path / "site", f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["clean.jsonl", "two frames.jsonl.zst", "table.parquet"])
def test_files_are_read_from_the_web(site, name):
    (site[0] / name).write_bytes(RECORD_FILES[name])
    assert read(f"{site[1]}/{name}?download=true") == TEXTS


def test_a_missing_or_dropped_download_is_an_error(site):
    (site[0] / "dropped.txt").write_text("some text " * 1000)
    for name, message in ("missing.txt", "not found"), ("dropped.txt", "Cannot read"):
        with pytest.raises(quillax.InputError, match=message) as refusal:
            read(f"{site[1]}/{name}?signature=hunter2")
        assert name in str(refusal.value) and "hunter2" not in str(refusal.value)


def test_a_signature_reaches_no_log_and_no_run(tmp_path, site, text_file, capsys):
    (site[0] / "a.txt").write_bytes(text_file.read_bytes())
    quillax.Trainer(toy_config(f"{site[1]}/a.txt?signature=hunter2"), tmp_path / "run").fit(1)
    written = b"".join(snapshot(tmp_path / "run").values()) + capsys.readouterr().err.encode()
    assert b"/a.txt" in written and b"hunter2" not in written


@pytest.mark.parametrize("flag", ["--data", "--config", "--data.tokenizer", "--from"])
@pytest.mark.parametrize("name", ["missing.json", "bad.json"])
def test_no_refusal_repeats_a_password_or_a_signature(site, text_file, capsys, flag, name):
    (site[0] / "bad.json").write_text("{")
    address = f"{site[1].replace('//', '//me:hunter2@')}/{name}?signature=hunter2"
    assert main(["train", str(site[0] / "run"), f"--data={text_file}", flag, address]) == 2
    message = capsys.readouterr().err
    assert name in message and "hunter2" not in message


def test_a_key_in_a_buckets_address_is_refused_unseen():
    with pytest.raises(quillax.InputError, match="environment") as refusal:
        read("s3://me:hunter/2@bucket/a.txt")
    assert "hunter" not in str(refusal.value)
