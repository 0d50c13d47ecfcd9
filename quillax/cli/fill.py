"""Show an encoder's likeliest tokens for each mask in a text."""

import argparse

from quillax.cli.flags import Flags, add_action, add_model, add_top, opened, text
from quillax.cli.output import print_json, print_tokens
from quillax.evaluate.options import MASK


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--text", "--prompt", metavar="TEXT", type=text, required=True)
    parser.add_argument(
        "--mask", metavar="TEXT", type=text, default=MASK, help=f"By default {MASK}."
    )
    add_top(parser, 5)
    add_action(parser, _fill)


def _fill(flags: Flags) -> None:
    masks = opened(flags).fill(flags.text, flags.top, flags.mask)
    if flags.json:
        print_json({"masks": masks})
        return
    print_tokens([{"mask": n} | vars(one) for n, each in enumerate(masks, 1) for one in each])
