"""Train a byte-level BPE tokenizer."""

import argparse

import quillax
from quillax.cli.flags import Flags, Parser, add_action, add_data, count, given
from quillax.cli.output import print_result
from quillax.config import DataConfig


def add_flags(parser: Parser) -> None:
    train = parser.add_subparsers(required=True, metavar="train").add_parser("train", help=__doc__)
    train.add_argument("out", metavar="OUT", help="The file to write.")
    train.add_argument(
        "--vocab-size", metavar="N", type=count, required=True, help="Counts the reserved markers."
    )
    train.add_argument(
        "--sample-bytes",
        metavar="N",
        type=count,
        default=argparse.SUPPRESS,
        help="Learn from about this much text, shared among the files. By default 1e9.",
    )
    add_action(train, _train)
    add_data(train)


def _train(flags: Flags) -> None:
    config = DataConfig(**given(flags, DataConfig))
    sample = {"sample_bytes": flags.sample_bytes} if "sample_bytes" in flags else {}
    made = quillax.train_tokenizer(flags.out, config, flags.vocab_size, **sample)
    print_result(flags, {"vocab_size": made.vocab_size, "fingerprint": made.fingerprint})
