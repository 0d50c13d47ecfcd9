"""Train a grid of runs, or IsoFLOP curves."""

import quillax
from quillax.cli.flags import Flags, Parser, add_action, add_preset, add_sections, layers, numbers
from quillax.cli.output import print_json, print_table
from quillax.errors import InputError
from quillax.presets import DEFAULT_PRESET


def add_flags(parser: Parser) -> None:
    parser.usage = (
        "%(prog)s DIR --data PATH... (--grid KEY=A,B... | --flops C1,C2) [--SECTION.KEY VALUE]..."
    )
    parser.add_argument("folder", metavar="DIR", help="The folder for the runs.")
    parser.add_argument(
        "--grid",
        metavar="KEY=A,B",
        nargs="+",
        action="extend",
        default=[],
        help="As in train.seed=0,1.",
    )
    for flag, meaning in {
        "--flops": "Budgets, each tried at five sizes, or at those of --grid model.size.",
        "--cooldowns": "Budgets in tokens. The shorter runs branch from the longest.",
    }.items():
        parser.add_argument(flag, metavar="A,B", type=numbers, default=[], help=meaning)
    parser.add_argument("--index", metavar="I", type=int, help="Train only this cell, from 0.")
    parser.add_argument("--dry-run", action="store_true", help="Show the cost, and do nothing.")
    add_preset(parser)
    add_action(parser, _sweep)
    add_sections(parser)


def _sweep(flags: Flags) -> None:
    grid: dict[str, list[str]] = {}
    for key, _, values in (each.partition("=") for each in flags.grid):
        if not values or key in grid:
            raise InputError(f"Give each key of --grid once, as KEY=A,B. Check {key!r:.60}.")
        grid[key] = [value.strip() for value in values.split(",")]
    sweep = quillax.Sweep(
        flags.folder,
        layers(flags),
        grid,
        flags.flops,
        flags.cooldowns,
        flags.preset or DEFAULT_PRESET,
    )
    rows = sweep.dry_run() if flags.dry_run else sweep.run(flags.index)
    total = {"flops": sum(row["flops"] for row in rows)} if flags.dry_run else {}
    if flags.json:
        print_json({"cells": rows} | total)
        return
    if total:
        rows.append(dict.fromkeys(rows[0]) | {"name": "total"} | total)
    print_table(rows)
