"""Train a model on text, or resume the run in a folder."""

import dataclasses
from collections.abc import Callable

import quillax
from quillax.cli.flags import (
    Flags,
    Parser,
    add_action,
    add_allow_plugin,
    add_preset,
    add_sections,
    add_settings,
    count,
    given,
    layers,
)
from quillax.cli.output import print_result
from quillax.config import ClusterConfig, Config
from quillax.errors import InputError
from quillax.presets import DEFAULT_PRESET, read_preset


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN --data PATH... [--preset NAME] [--SECTION.KEY VALUE]..."
    add_preset(parser)
    parser.add_argument(
        "--from", dest="parent", metavar="MODEL", help="Start from this model and its settings."
    )
    parser.add_argument(
        "--from-step",
        metavar="STEP",
        type=count,
        help="Branch from this step, with its optimizer state and place in the data.",
    )
    add_run_flags(parser, _train)


def add_run_flags(parser: Parser, action: Callable[[Flags], None]) -> None:
    parser.add_argument("run", metavar="RUN", help="The folder for the run.")
    for flag, meaning in {
        "--stop-after": "Save and stop at this step.",
        "--rewind": "Go back to this kept step, once, and delete the later ones.",
    }.items():
        parser.add_argument(flag, metavar="STEP", type=count, help=meaning)
    parser.add_argument("--dry-run", action="store_true", help="Show the cost, and do nothing.")
    parser.add_argument("--device", metavar="KIND", help="For --dry-run: h100, tpu-v5p and others.")
    add_action(parser, action)
    add_allow_plugin(parser)
    add_sections(parser)
    add_settings(parser, ClusterConfig)


def run(flags: Flags, config: Config, from_step: int | None = None) -> None:
    if flags.device and not flags.dry_run:
        raise InputError("--device is for --dry-run. Training uses the devices that JAX finds.")
    hosts = ClusterConfig(**given(flags, ClusterConfig))
    trainer = quillax.Trainer(config, flags.run, flags.parent, from_step, hosts)
    if flags.dry_run:
        estimate = trainer.dry_run(flags.device, stop_after=flags.stop_after, rewind=flags.rewind)
        print_result(flags, estimate)
        return
    from quillax import cluster

    result = trainer.fit(flags.stop_after, rewind=flags.rewind)
    if not cluster.is_first():
        return
    if result.sample and not flags.json:
        print(result.sample, end="\n\n")
        result = dataclasses.replace(result, sample=None)
    print_result(flags, result)


def _train(flags: Flags) -> None:
    preset = flags.preset or (DEFAULT_PRESET if flags.parent is None else None)
    changes = (read_preset(preset) if preset else []) + layers(flags)
    if flags.parent is None:
        run(flags, Config().updated(*changes), flags.from_step)
    else:
        run(
            flags,
            quillax.inherited(flags.parent, flags.run, *changes, allow_plugin=flags.allow_plugin),
            flags.from_step,
        )
