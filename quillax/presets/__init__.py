"""Settings in TOML: the recipes in this folder, and users' own files."""

import tomllib
from pathlib import Path
from typing import Any

from quillax.common.files import PathLike, shown
from quillax.common.text import read_text
from quillax.errors import InputError, suggest

DEFAULT_PRESET = "tiny"
MAX_FILE_CHARACTERS = 2**22
_FOLDER = Path(__file__).parent


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def read_preset(name: str) -> list[dict[str, Any]]:
    """Its layers of settings: those of the preset that it `extends`, then its own."""
    if name not in preset_names():
        raise InputError(f"Unknown preset {name}. {suggest(name, preset_names())}")
    own = read_settings_file(_FOLDER / f"{name}.toml")
    return [*read_preset(own.pop("extends")), own] if "extends" in own else [own]


def read_settings_file(path: PathLike) -> dict[str, Any]:
    name, text = shown(path), read_text(path, MAX_FILE_CHARACTERS)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{name} is not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply. Settings are SECTION.KEY.") from None
