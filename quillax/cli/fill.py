"""Show an encoder's likeliest tokens for each mask in a text."""

import argparse

from quillax.cli.flags import Flags, Parser, add_action, add_model, add_top, opened, text
from quillax.cli.output import print_json, print_tokens


def add_flags(parser: Parser) -> None:
    add_model(parser)
    parser.add_argument("--text", "--prompt", metavar="TEXT", type=text, required=True)
    parser.add_argument(
        "--mask", metavar="TEXT", type=text, default=argparse.SUPPRESS, help="By default [MASK]."
    )
    add_top(parser, 5)
    add_action(parser, _fill)


def _fill(flags: Flags) -> None:
    marker = {"mask": flags.mask} if "mask" in flags else {}
    masks = opened(flags).fill(flags.text, flags.top, **marker)
    if flags.json:
        print_json({"masks": masks})
        return
    print_tokens([{"mask": n} | vars(one) for n, each in enumerate(masks, 1) for one in each])
