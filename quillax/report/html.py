"""Self-contained HTML pages, with users' text escaped."""

from pathlib import Path
from typing import Any

from upath import UPath

from quillax.common.files import PathLike, as_path, reading, writing
from quillax.common.records import atomic_writer
from quillax.errors import InputError

_SIGNATURE = b'<meta name="generator" content="Quillax">'


def page_path(out: PathLike) -> UPath:
    """Where to write a page. It refuses to overwrite anything but an earlier report."""
    target = as_path(out)
    with reading(target):
        if target.is_dir() or (target.exists() and not _is_empty_or_report(target)):
            raise InputError(f"{target} is not an earlier report. Name a new file.")
    return target


def _is_empty_or_report(path: UPath) -> bool:
    start = path.fs.head(path.path)
    return not start or _SIGNATURE in start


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
    if type(value) is int:
        return f"{value:,}"
    return "" if value is None else value
