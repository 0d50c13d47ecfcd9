import os
import subprocess
import sys

import pytest

from quillax import InputError
from tests.data.helpers import corpus, documents_in, read
from tests.helpers import prose

TEXT = prose(20_000)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUILLAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


def copies(cache):
    return len(list(cache.glob("*/parts/*.tokens")))


def write(path, second):
    path.write_text(TEXT, "utf-8")
    os.utime(path, (second, second))
    return path


def test_a_changed_file_replaces_its_entry(cache, tmp_path):
    read(write(tmp_path / "other.txt", 0))
    for second in range(4):
        assert read(write(tmp_path / "a.txt", second)) == [TEXT]
        assert copies(cache) == 2


def test_the_least_recently_used_go_first(cache, tmp_path, monkeypatch):
    paths = [write(tmp_path / f"{n}.txt", 0) for n in range(3)]
    read(paths[0])
    (first,) = cache.iterdir()
    size = sum(path.stat().st_size for path in first.rglob("*") if path.is_file())
    (cache / "notes").mkdir()
    monkeypatch.setenv("QUILLAX_CACHE_GB", str(2.5 * size / 1e9))
    for path in paths[1], paths[0], paths[2]:
        read(path)
    assert copies(cache) == 2 and first.exists() and (cache / "notes").exists()


def test_what_a_live_run_reads_is_never_evicted(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("QUILLAX_CACHE_GB", "0")
    live = corpus(write(tmp_path / "a.txt", 0), validation=0).sources[0].tokens
    other = "import sys; from tests.data.helpers import read; read(sys.argv[1])"
    subprocess.run([sys.executable, "-c", other, write(tmp_path / "a.txt", 1)], check=True)
    read(write(tmp_path / "a.txt", 2))
    assert documents_in(live) == [TEXT] and copies(cache) == 2
    del live
    read(write(tmp_path / "a.txt", 3))
    assert copies(cache) == 1


def test_a_damaged_entry_is_made_again(cache, tmp_path):
    read(path := write(tmp_path / "a.txt", 0))
    (tokens,) = cache.glob("*/parts/*.tokens")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    with pytest.raises(InputError, match=r"damaged.*Run the command again"):
        read(path)
    assert read(path) == [TEXT]
    tokens.unlink()
    assert read(path) == [TEXT]
