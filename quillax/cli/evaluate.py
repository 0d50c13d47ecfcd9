"""Measure a model's loss, perplexity and bits per byte on text."""

import argparse

import quillax
from quillax.cli.flags import Flags, add_action, add_data, add_model, count, given, print_result
from quillax.config import DataConfig


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--context", metavar="N", type=count, help="By default, the model's.")
    parser.add_argument(
        "--stride", metavar="N", type=count, help="Tokens between windows. By default, the context."
    )
    add_action(parser, _evaluate)
    add_data(parser)


def _evaluate(flags: Flags) -> None:
    reading = given(flags, DataConfig)
    model = quillax.LanguageModel(flags.model, flags.precision)
    score = model.evaluate(reading.pop("paths", ()), flags.context, flags.stride, **reading)
    print_result(flags, score)
