"""Paths, local or in a bucket, and what can go wrong at them."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import platformdirs
from upath import UPath

from quillax.errors import InputError, QuillaxError, missing_extra, suggest

PathLike = str | os.PathLike[str] | UPath

RUN_MARKER = "quillax-run.json"
SWEEP_MARKER = "quillax-sweep.json"
DATA_MARKER = "quillax-data.json"
_STORAGE_CLIENTS = {"aiohttp", "aiobotocore", "botocore", "gcsfs", "google"}
_EXTRA_FOR_SCHEME = {"http": None, "https": None, "s3": "s3", "gs": "gcs"}


def as_path(location: PathLike) -> UPath:
    """An absolute path for a file name or URL."""
    text = str(location)
    if not text:
        raise InputError(
            "A path is empty. If it comes from a shell variable, check that it is set."
        )
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        return UPath(Path(text).expanduser().absolute())
    if scheme not in _EXTRA_FOR_SCHEME:
        raise InputError(f"Cannot read {scheme}:// addresses. {suggest(scheme, _EXTRA_FOR_SCHEME)}")
    if _EXTRA_FOR_SCHEME[scheme] and re.match(r"[^/:]*:.*@", rest):
        raise InputError(f"An address with {scheme}:// takes no key. Set it in the environment.")
    try:
        # Other jobs write to buckets too, so no listing is remembered.
        options = _web_options() if scheme.startswith("http") else {"use_listings_cache": False}
        path = UPath(text, **options)
        _ = path.fs
    except ImportError:
        raise missing_extra(f"{scheme}://", str(_EXTRA_FOR_SCHEME[scheme])) from None
    return path


def _web_options() -> dict[str, Any]:
    import aiohttp

    # aiohttp would otherwise ignore proxies, and end every download after five minutes.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=60, sock_read=300)
    return {"client_kwargs": {"timeout": timeout, "trust_env": True}}


def is_local(path: UPath) -> bool:
    return not path.protocol


def is_web(location: PathLike) -> bool:
    return str(location).startswith(("http://", "https://"))


def shown(location: PathLike) -> str:
    """A location for logs and records: without the password or signature of a web address."""
    text = str(location)
    if not is_web(text):
        return text
    parts = urlsplit(text)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def cache_folder() -> Path:
    """Where tokenized text and compiled programs are kept. It is safe to delete."""
    return Path(os.environ.get("QUILLAX_CACHE") or platformdirs.user_cache_dir("quillax"))


@contextlib.contextmanager
def reading(location: PathLike) -> Iterator[None]:
    """Report a failure to read a file of the user's as bad input."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{shown(location)} was not found. Check the path.") from None
    except Exception as error:
        raise InputError(f"Cannot read {shown(location)}: {_storage_fault(error)}") from None


@contextlib.contextmanager
def writing(location: PathLike, remedy: str = "") -> Iterator[None]:
    """Report a failure to write by its place and cause. Only a forbidden place is bad input."""
    try:
        yield
    except Exception as error:
        message = f"Cannot write {shown(location)}: {_storage_fault(error)}. {remedy}".rstrip()
        forbidden = isinstance(error, PermissionError | NotADirectoryError | FileNotFoundError)
        read_only = getattr(error, "errno", None) == errno.EROFS
        raise (InputError if forbidden or read_only else QuillaxError)(message) from None


def _storage_fault(error: Exception) -> str:
    """What a disk or a server said, without any signature. Other errors are raised again."""
    from_client = type(error).__module__.partition(".")[0] in _STORAGE_CLIENTS
    if isinstance(error, BrokenPipeError) or not (from_client or isinstance(error, OSError)):
        raise error
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return re.sub(r"\?[^\s']+", "", cause.partition("\n")[0])


def open_stream(location: str, *, seekable: bool = False) -> IO[bytes]:
    if "://" not in location:
        return open(location, "rb")
    path = as_path(location)
    # One request for the whole file also works on servers that cannot send a range.
    in_one_request = is_web(location) and not seekable
    return path.fs.open(path.path, "rb", block_size=0 if in_one_request else 2**23)


def claim_folder(folder: UPath, marker: str, purpose: str) -> None:
    """Refuse a destination that holds anything but earlier work of the same kind."""
    if is_web(folder):
        raise InputError(
            f"{shown(folder)} is a web address. Name a folder or a bucket for {purpose}."
        )
    with reading(folder):
        if not folder.exists():
            return
        if not folder.is_dir():
            raise InputError(f"{folder} is a file. Name a new or empty folder for {purpose}.")
        names = [entry.name for entry in folder.iterdir()]
    foreign = [name for name in names if not name.startswith(".") and name != "lost+found"]
    if foreign and marker not in names:
        raise InputError(
            f"{folder} holds something else ({min(foreign)}). "
            f"Name a new or empty folder for {purpose}."
        )
