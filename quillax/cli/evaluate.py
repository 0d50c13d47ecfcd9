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
        help="Carry the KV cache on, so every token has a full context.",
    )
    parser.add_argument("--task", metavar="FILE.jsonl", help="Multiple-choice or last-word items.")
    add_action(parser, _evaluate)
    add_settings(parser, DataConfig, {"paths", "text_key", "encoding", "targets", "special_tokens"})
    add_settings(parser, BleuOptions)
    add_settings(parser, TaskOptions)


def _evaluate(flags: Flags) -> None:
    data_options = given(flags, DataConfig)
    task_options = given(flags, TaskOptions)
    bleu_options = given(flags, BleuOptions)
    sets_windows = flags.carry or flags.context is not None or flags.stride is not None
    is_for_text = data_options or bleu_options or sets_windows
    if is_for_text and (task_options or flags.task is not None):
        raise InputError(
            "Give either --data with --context and --stride, or --task with --limit and --shots."
        )
    model = opened(flags)
    if flags.task is not None:
        print_result(flags, model.evaluate_task(flags.task, **task_options))
        return
    paths, bleu = data_options.pop("paths", ()), {}
    if model.config.model.has_source or bleu_options:
        data_options.pop("text_key", None)
        data_options.pop("special_tokens", None)
        bleu = asdict(model.evaluate_bleu(paths, **data_options, **bleu_options))
    score = model.evaluate(paths, flags.context, flags.stride, carry=flags.carry, **data_options)
    print_result(flags, asdict(score) | bleu)
