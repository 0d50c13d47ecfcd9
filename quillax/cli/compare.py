"""Compare runs, grouped by the settings that differ."""

import quillax
from quillax.cli.flags import Flags, Parser, add_action
from quillax.cli.output import print_json, print_table


def add_flags(parser: Parser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="Runs, or folders of them.")
    parser.add_argument("--csv", action="store_true", help="Print CSV.")
    add_action(parser, _compare)


def _compare(flags: Flags) -> None:
    from quillax.scaling.spreadsheets import as_csv

    rows = quillax.compare(flags.folders)
    if flags.json:
        print_json({"groups": rows})
    elif flags.csv:
        print(as_csv(rows), end="")
    else:
        print_table(rows)
