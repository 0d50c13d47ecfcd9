"""Print a vector for each text, as a line of JSON."""

from quillax.bulk import embed_file
from quillax.cli.flags import Flags, Parser, add_action, add_model, opened, text
from quillax.cli.output import print_json


def add_flags(parser: Parser) -> None:
    add_model(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", "--prompt", metavar="TEXT", type=text, action="append")
    source.add_argument("--input", metavar="FILE.jsonl", help='One {"text": ...} a line.')
    add_action(parser, _embed)


def _embed(flags: Flags) -> None:
    model = opened(flags)
    for vector in model.embed(flags.text) if flags.text else embed_file(model, flags.input):
        print_json({"embedding": vector.tolist()})
