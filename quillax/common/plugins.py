"""Parts of a model and optimizers from other packages, named as `my_package:name`."""

import pkgutil
import re
from collections.abc import Collection
from typing import Any

from quillax.errors import InputError

Allowed = str | Collection[str | None]
"""The plug-ins that the user allows a run to import."""


def is_import_path(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", text))


def imported(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import the plug-in {path}: {error}. Install its package, or add its folder to "
            "PYTHONPATH."
        ) from None


def imported_class[Base](path: str, base: type[Base]) -> type[Base]:
    found = imported(path)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"The plug-in {path} must be a subclass of {base.__name__}.")
    return found


def check_allowed(name: str | None, allowed: Allowed, run: object) -> None:
    """A run folder can come from anyone, so it never decides by itself what is imported."""
    if (
        name
        and is_import_path(name)
        and name not in ([allowed] if isinstance(allowed, str) else allowed)
    ):
        raise InputError(
            f"{run} needs the plug-in {name}, and importing that runs its code. If you trust it, "
            f"give --allow-plugin {name}."
        )
