"""Writes settings.md from the dataclasses."""

from pathlib import Path

from quillax.config import SECTIONS, ClusterConfig
from quillax.config.settings import settings_of
from quillax.evaluate.options import BleuOptions, TaskOptions
from quillax.generate.options import Sampling
from quillax.interop.options import ExportOptions
from quillax.serve.options import ServeOptions

OPENING = """# Settings

`python docs/write_settings.py` makes this page from the dataclasses. A key with a dot is both a
flag, as in `--model.width 64`, and a key in that section of a TOML file. The others are flags of
the command in their heading. [A preset](training.md#settings) overrides these defaults, and `tiny`
applies unless you name another.
"""
GROUPS = {
    **{f"[{name}]": section for name, section in SECTIONS.items()},
    "train, on several hosts": ClusterConfig,
    "generate": Sampling,
    "eval, of a task": TaskOptions,
    "eval, of pairs": BleuOptions,
    "export": ExportOptions,
    "serve": ServeOptions,
}


def page():
    lines = [OPENING]
    for title, group in GROUPS.items():
        lines += [
            f"## {title}\n",
            f"{group.__doc__}\n",
            "| key | default | |",
            "| --- | --- | --- |",
        ]
        for each in settings_of(group):
            default = "" if each.default in (None, ()) else f"`{str(each.default).lower()}`"
            choices = f" One of `{'`, `'.join(each.choices)}`." * bool(each.choices)
            meaning = each.description + choices + " A list." * each.is_list
            lines.append(f"| `{group.PREFIX}{each.key}` | {default} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
