"""Talk to a model. Each line is a message; /clear starts again, and Ctrl-D or /exit ends."""

import sys
from collections.abc import Iterator
from typing import Any

import quillax
from quillax.cli.flags import (
    Flags,
    Parser,
    add_action,
    add_model,
    add_settings,
    given,
    json_object,
    opened,
    text,
)
from quillax.cli.output import print_json
from quillax.common.console import log
from quillax.config.settings import settings_of
from quillax.errors import InputError, Stopped
from quillax.generate.options import Sampling

_NOT_FOR_CHAT = {"n", "beams", "length_penalty", "logprobs"}


def add_flags(parser: Parser) -> None:
    add_model(parser)
    parser.add_argument("--system", metavar="TEXT", type=text, help="A system message.")
    parser.add_argument(
        "--chat-template-kwargs",
        metavar="JSON",
        type=json_object,
        help='Variables for the chat template, as in {"enable_thinking": false}.',
    )
    add_action(parser, _chat)
    add_settings(parser, Sampling, {each.name for each in settings_of(Sampling)} - _NOT_FOR_CHAT)


def _chat(flags: Flags) -> None:
    options = given(flags, Sampling)
    Sampling(**options)  # A bad option is refused before the model is opened.
    model = opened(flags)
    sampling = model.sampling(options)
    opening = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    template = {"chat_template_kwargs": flags.chat_template_kwargs}

    def prompt_length(history: list[dict[str, str]]) -> int:
        return len(model.chat_ids(opening + history, limited=False, **template))

    # A model with no chat template is refused before anything is typed.
    prompt_length([{"role": "user", "content": "?"}])
    room = model.context - min(sampling.max_tokens, model.context // 4)
    turns: list[dict[str, str]] = []
    for line in _lines():
        if line == "/clear":
            turns = []
            continue
        history = [*turns, {"role": "user", "content": line}]
        while len(history) > 1 and prompt_length(history) > room:
            history = history[2:]
            log.info("The context is full, so the oldest turn is forgotten.")
        try:
            reply = _reply(model, opening + history, options | template, flags)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            log.warning(error)
        else:
            turns = [*history, {"role": "assistant", "content": reply}]


def _reply(
    model: "quillax.LanguageModel",
    messages: list[dict[str, str]],
    options: dict[str, Any],
    flags: Flags,
) -> str:
    if flags.json:
        (completion,) = model.chat(messages, **options)
        print_json(completion)
        return completion.text
    pieces = []
    try:
        for piece in model.stream(messages, **options):
            pieces.append(piece)
            print(piece, end="", flush=True)
    except KeyboardInterrupt as stop:  # On a terminal, Ctrl-C only cuts the reply short.
        if isinstance(stop, Stopped) or not sys.stdin.isatty():
            raise
    print(flush=True)
    return "".join(pieces)


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        raw = sys.stdin.buffer.readline()
        try:
            line = raw.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise InputError("A message is not valid UTF-8.") from None
        if not raw or line == "/exit":
            return
        if line:
            yield line
