"""Train a model on text, or resume the run in a folder."""

import argparse
import dataclasses

import quillax
from quillax.cli.flags import Flags, add_action, add_settings, count, given_sections, print_result
from quillax.config import SECTIONS, Config
from quillax.presets import DEFAULT_PRESET, preset_names


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN --data PATH... [--preset NAME] [--SECTION.KEY VALUE]..."
    parser.add_argument("run", metavar="RUN", help="The folder for the run.")
    parser.add_argument(
        "--preset",
        metavar="NAME",
        default=DEFAULT_PRESET,
        help=f"One of {', '.join(preset_names())}. By default {DEFAULT_PRESET}.",
    )
    parser.add_argument("--config", metavar="FILE.toml", help="Settings that override the preset.")
    parser.add_argument(
        "--stop-after", metavar="STEP", type=count, help="Save and stop at this step."
    )
    add_action(parser, _train)
    for section in SECTIONS.values():
        add_settings(parser, section)


def _train(flags: Flags) -> None:
    sections = given_sections(flags)
    if flags.config is None:
        config = Config.from_preset(flags.preset, **sections)
    else:
        config = Config.from_toml(flags.config, flags.preset, **sections)
    result = quillax.Trainer(config, flags.run).fit(flags.stop_after)
    if result.sample and not flags.json:
        print(result.sample, end="\n\n")
        result = dataclasses.replace(result, sample=None)
    print_result(flags, result)
