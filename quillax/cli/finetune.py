"""Train a model further, on chats or on text."""

import argparse

import quillax
from quillax.cli import train
from quillax.cli.flags import MODEL_HELP, Flags, Parser, layers


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN --from MODEL --data PATH... [--SECTION.KEY VALUE]..."
    parser.add_argument("--from", dest="parent", metavar="MODEL", required=True, help=MODEL_HELP)
    parser.add_argument(
        "--lora-rank",
        dest="model.lora_rank",
        metavar="R",
        default=argparse.SUPPRESS,
        help="Train only adapters of this rank. By default every weight is trained.",
    )
    train.add_run_flags(parser, _finetune)


def _finetune(flags: Flags) -> None:
    train.run(
        flags,
        quillax.finetuning(
            flags.parent, flags.run, *layers(flags), allow_plugin=flags.allow_plugin
        ),
    )
