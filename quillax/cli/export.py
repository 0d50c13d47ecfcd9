"""Write a model for transformers or llama.cpp."""

import quillax
from quillax.cli.flags import MODEL_HELP, Flags, Parser, add_action, add_settings, given
from quillax.cli.output import print_result
from quillax.interop.options import ExportOptions


def add_flags(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("out", metavar="OUT", help="A new folder for hf, or a new file for gguf.")
    parser.add_argument("--dry-run", action="store_true", help="Only say whether it can be done.")
    add_action(parser, _export)
    add_settings(parser, ExportOptions)


def _export(flags: Flags) -> None:
    options = given(flags, ExportOptions)
    print_result(flags, quillax.export(flags.model, flags.out, **options, dry_run=flags.dry_run))
