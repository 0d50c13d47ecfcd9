"""The files of a Hugging Face model, in a folder or on the hub. Only `hf:` names download."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from quillax.common.files import DATA_MARKER, RUN_MARKER, PathLike, as_path, is_local, reading
from quillax.common.text import MAX_RECORD_CHARACTERS, read_text
from quillax.errors import InputError

PREFIX = "hf:"
CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADDED_TOKENS_FILE = "added_tokens.json"
ADAPTER_FILE = "adapter_config.json"
TEMPLATES_FOLDER = "additional_chat_templates"
_SMALL_FILES = [
    CONFIG_FILE,
    TOKENIZER_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG_FILE,
    GENERATION_FILE,
    SPECIAL_TOKENS_FILE,
    INDEX_FILE,
    ADDED_TOKENS_FILE,
    ADAPTER_FILE,
    f"{TEMPLATES_FOLDER}/*.jinja",
]


def is_hugging_face(location: PathLike) -> bool:
    """Whether this names a Hugging Face model, and not something of ours."""
    if str(location).startswith(PREFIX):
        return True
    folder = as_path(location)
    with reading(folder):
        if not folder.is_dir():
            return False
        if any((folder / name).exists() for name in (RUN_MARKER, DATA_MARKER)):
            return False
        return any((folder / name).exists() for name in (CONFIG_FILE, TOKENIZER_FILE, ADAPTER_FILE))


class ModelFiles:
    """From the hub, every file is of one commit, and the weights come only when asked for."""

    def __init__(self, location: PathLike) -> None:
        self.name, self._repository = str(location), None
        if self.name.startswith(PREFIX):
            self._repository, _, revision = self.name.removeprefix(PREFIX).partition("@")
            self._folder = self._download(self._repository, revision or None, _SMALL_FILES)
            self.location = f"{PREFIX}{self._repository}@{self._folder.name}"
        elif is_local(folder := as_path(location)):
            self._folder, self.location = Path(folder.path), str(folder)
        else:
            raise InputError(f"{folder} is a Hugging Face model. Copy it to a disk to load it.")

    def find(self, name: str) -> Path | None:
        if not re.fullmatch(r"\w[\w .+-]*", name):
            raise InputError(
                f"{self.name} names the file {name!r:.80}, which is not in its folder."
            )
        path = self._folder / name
        with reading(self._folder):
            if self._repository and name not in _SMALL_FILES and not path.is_file():
                self._download(self._repository, self._folder.name, [name])
            if not path.is_file():
                return None
            return self._checked_template_path(path) if name == TEMPLATE_FILE else path

    def require(self, name: str, remedy: str = "") -> Path:
        if path := self.find(name):
            return path
        raise InputError(f"{self.name} has no {name}. {remedy}".rstrip())

    def text(self, name: str) -> str | None:
        path = self.find(name)
        return read_text(path, MAX_RECORD_CHARACTERS) if path else None

    def additional_templates(self) -> dict[str, str]:
        """The chat templates other than the default, by name."""
        with reading(self._folder):
            paths = sorted((self._folder / TEMPLATES_FOLDER).glob("*.jinja"))
            return {
                path.stem: read_text(self._checked_template_path(path), MAX_RECORD_CHARACTERS)
                for path in paths
            }

    def json(self, name: str) -> dict[str, Any]:
        """The object in a file, which is empty if there is no such file."""
        text = self.text(name)
        with self.parsing(name):
            # msgspec would refuse the NaN and Infinity that Python writes.
            return {} if text is None else msgspec.convert(json.loads(text), dict[str, Any])

    def record[Record](self, name: str, kind: type[Record]) -> Record:
        with self.parsing(name):
            return msgspec.convert(self.json(name), kind)

    @contextlib.contextmanager
    def parsing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            if str(error).startswith(self.name):
                raise
            raise InputError(f"{self.name}: cannot use {name}. {error}") from None

    def _checked_template_path(self, path: Path) -> Path:
        """Refuse a symlink that could copy a private file into runs and exports as a template.

        A link must lead to this folder, to a file of the same name or to a hub cache.
        """
        real = path.resolve()
        is_cached = real.parent.name == "blobs" and real.parent.parent.name.startswith("models--")
        if is_cached or real.name == path.name or real.is_relative_to(self._folder.resolve()):
            return path
        raise InputError(f"{path} is a link that leaves its folder. Copy the file there.")

    def _download(self, repository: str, revision: str | None, names: list[str]) -> Path:
        """The folder of the commit. Without a network, it is the one in the cache."""
        from huggingface_hub import errors, snapshot_download, utils

        class Silent(utils.tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})

        try:
            bar = Silent if names is _SMALL_FILES or not sys.stderr.isatty() else None
            return Path(
                snapshot_download(
                    repository, revision=revision, allow_patterns=names, tqdm_class=bar
                )
            )
        except errors.LocalEntryNotFoundError:
            cause = "it is not in the cache, and the hub did not serve it"
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            cause = re.sub(r"\?\S+", "", str(error).strip().partition("\n")[0]).rstrip(".")
        raise InputError(
            f"Cannot get {self.name}: {cause}.\nCheck the name and the network, set HF_TOKEN for a "
            "gated model, or name a local folder."
        )
