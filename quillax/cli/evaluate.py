"""Measure a model's perplexity on text, or its accuracy on a task."""

import argparse

from quillax.cli.flags import (
    Flags,
    add_action,
    add_data,
    add_model,
    add_settings,
    count,
    given,
    opened,
)
from quillax.cli.output import print_result
from quillax.config import DataConfig
from quillax.errors import InputError
from quillax.evaluate.options import TaskOptions


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--context", metavar="N", type=count, help="By default, the model's.")
    parser.add_argument(
        "--stride", metavar="N", type=count, help="Tokens between windows. By default, the context."
    )
    parser.add_argument("--task", metavar="FILE.jsonl", help="Multiple-choice or last-word items.")
    add_action(parser, _evaluate)
    add_data(parser)
    add_settings(parser, TaskOptions)


def _evaluate(flags: Flags) -> None:
    reading, asking = given(flags, DataConfig), given(flags, TaskOptions)
    for_text = reading or flags.context is not None or flags.stride is not None
    if for_text and (asking or flags.task is not None):
        raise InputError(
            "Give either --data with --context and --stride, or --task with --limit and --shots."
        )
    model = opened(flags)
    if flags.task is not None:
        print_result(flags, model.evaluate_task(flags.task, **asking))
        return
    score = model.evaluate(reading.pop("paths", ()), flags.context, flags.stride, **reading)
    print_result(flags, score)
