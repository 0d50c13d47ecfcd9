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
    opened,
    text,
)
from quillax.cli.output import print_json
from quillax.console import log
from quillax.errors import InputError, Stopped
from quillax.generate.options import Sampling
from quillax.settings import settings_of

_NOT_FOR_CHAT = {"n", "beams", "length_penalty", "logprobs"}


def add_flags(parser: Parser) -> None:
    add_model(parser)
    parser.add_argument("--system", metavar="TEXT", type=text, help="A system message.")
    add_action(parser, _chat)
    add_settings(parser, Sampling, {each.name for each in settings_of(Sampling)} - _NOT_FOR_CHAT)


def _chat(flags: Flags) -> None:
    options = given(flags, Sampling)
    Sampling(**options)  # A bad option is refused before the model is opened.
    model = opened(flags)
    sampling = model.sampling(options)
    opening = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    model.chat_ids([*opening, {"role": "user", "content": "?"}], limited=False)  # Has a template.
    room = model.context - min(sampling.max_tokens, model.context // 4)
    turns: list[dict[str, str]] = []
    for line in _lines():
        if line == "/clear":
            turns = []
            continue
        asked = [*turns, {"role": "user", "content": line}]
        while len(asked) > 1 and len(model.chat_ids(opening + asked, limited=False)) > room:
            asked = asked[2:]
            log.info("The context is full, so the oldest turn is forgotten.")
        try:
            reply = _reply(model, opening + asked, options, flags)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            log.warning(error)
        else:
            turns = [*asked, {"role": "assistant", "content": reply}]


def _reply(
    model: "quillax.LanguageModel",
    messages: list[dict[str, str]],
    options: dict[str, Any],
    flags: Flags,
) -> str:
    if flags.json:
        print_json(completion := model.chat(messages, **options)[0])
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
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        raw = sys.stdin.buffer.readline()
        try:
            line = raw.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise InputError("A message is not valid UTF-8.") from None
        if not raw or line == "/exit":
            return
        if line:
            yield line
