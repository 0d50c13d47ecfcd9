"""Serve a model over HTTP, with OpenAI's API."""

import os
from typing import Any

from quillax.cli.flags import Flags, Parser, add_model, add_settings, given, opened
from quillax.serve.options import KEY_VARIABLE, ServeOptions


def add_flags(parser: Parser) -> None:
    add_model(parser)
    add_settings(parser, ServeOptions)
    parser.set_defaults(action=_serve)


def _serve(flags: Flags) -> None:
    from quillax.serve.server import Server

    key: dict[str, Any] = {"api_key": os.environ.get(KEY_VARIABLE) or None}
    options = ServeOptions(**key | given(flags, ServeOptions))
    Server(opened(flags), options).run()
