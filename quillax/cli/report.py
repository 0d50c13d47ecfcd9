"""Write one HTML page about runs or a sweep."""

import quillax
from quillax.cli.flags import Flags, Parser, add_action
from quillax.cli.output import print_json


def add_flags(parser: Parser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="Runs, or folders of them.")
    parser.add_argument("--out", metavar="FILE.html", required=True, help="The page to write.")
    parser.add_argument("--figures", metavar="DIR", help="Also save each figure and its CSV here.")
    parser.add_argument(
        "--figure-format", metavar="pdf|png|svg", default="pdf", help="By default pdf."
    )
    add_action(parser, _report)


def _report(flags: Flags) -> None:
    files = quillax.write_report(flags.folders, flags.out, flags.figures, flags.figure_format)
    if flags.json:
        print_json({"files": files})
    else:
        print(*files, sep="\n")
