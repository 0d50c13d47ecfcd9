"""Measure a model's perplexity on text, its BLEU on pairs, or its accuracy on a task."""

from dataclasses import asdict

from quillax.cli.flags import (
    Flags,
    Parser,
    add_action,
    add_model,
    add_settings,
    count,
    given,
    opened,
)
from quillax.cli.output import print_result
from quillax.config import DataConfig
from quillax.errors import InputError
from quillax.evaluate.options import BleuOptions, TaskOptions


def add_flags(parser: Parser) -> None:
    add_model(parser)
    parser.add_argument("--context", metavar="N", type=count, help="By default, the model's.")
    parser.add_argument(
        "--stride", metavar="N", type=count, help="Tokens between windows. By default, the context."
    )
    parser.add_argument(
        "--carry",
        action="store_true",
        help="Carry the cache on, so every token has a full context.",
    )
    parser.add_argument("--task", metavar="FILE.jsonl", help="Multiple-choice or last-word items.")
    add_action(parser, _evaluate)
    add_settings(parser, DataConfig, {"paths", "text_key", "encoding", "targets", "special_tokens"})
    add_settings(parser, BleuOptions)
    add_settings(parser, TaskOptions)


def _evaluate(flags: Flags) -> None:
    reading, asking, search = (
        given(flags, each) for each in (DataConfig, TaskOptions, BleuOptions)
    )
    for_text = reading or search or flags.carry or {flags.context, flags.stride} != {None}
    if for_text and (asking or flags.task is not None):
        raise InputError(
            "Give either --data with --context and --stride, or --task with --limit and --shots."
        )
    model = opened(flags)
    if flags.task is not None:
        print_result(flags, model.evaluate_task(flags.task, **asking))
        return
    paths, bleu = reading.pop("paths", ()), {}
    if model.config.model.has_source or search:
        reading.pop("text_key", None)
        reading.pop("special_tokens", None)
        bleu = asdict(model.evaluate_bleu(paths, **reading, **search))
    score = model.evaluate(paths, flags.context, flags.stride, carry=flags.carry, **reading)
    print_result(flags, asdict(score) | bleu)
