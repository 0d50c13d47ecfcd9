"""Pages that stand alone, and in which users' text stays text."""

from pathlib import Path
from typing import Any

from upath import UPath

from quillax.errors import InputError
from quillax.files import PathLike, as_path, reading, writing
from quillax.records import atomic_writer

_SIGNATURE = b'<meta name="generator" content="Quillax">'


def page_path(out: PathLike) -> UPath:
    """A page replaces nothing but another of ours."""
    with reading(target := as_path(out)):
        if target.is_dir() or (
            target.exists() and _SIGNATURE not in (target.fs.head(target.path) or _SIGNATURE)
        ):
            raise InputError(f"{target} is not an earlier report. Name a new file.")
    return target


def write_page(path: UPath, template: str, **values: Any) -> None:
    import jinja2

    environment = jinja2.Environment(autoescape=True, finalize=_readable)
    source = Path(__file__).with_name(template).read_text("utf-8")
    page = environment.from_string(source).render(values)
    with writing(path), atomic_writer(path) as file:
        file.write(page.encode(errors="replace"))


def _readable(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else f"{value:,}" if type(value) is int else value
