"""The `quillax` command. Each verb's module adds its flags and calls the library."""

import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from quillax import __version__
from quillax.cli import (
    bench,
    chat,
    compare,
    embed,
    evaluate,
    export,
    fill,
    finetune,
    fit,
    generate,
    inspect,
    prepare,
    report,
    serve,
    sweep,
    tokenizer,
    train,
)
from quillax.cli.flags import Parser
from quillax.cli.signals import raise_on_signals
from quillax.common.console import log
from quillax.errors import QuillaxError, Stopped, is_out_of_memory

VERBS = {
    "train": train,
    "finetune": finetune,
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "fill": fill,
    "embed": embed,
    "eval": evaluate,
    "export": export,
    "sweep": sweep,
    "fit": fit,
    "compare": compare,
    "report": report,
    "prepare": prepare,
    "tokenizer": tokenizer,
    "inspect": inspect,
    "bench": bench,
}


def make_parser() -> Parser:
    parser = Parser(prog="quillax", description="Pretrain language models and generate text.")
    parser.add_argument("--version", action="version", version=f"quillax {__version__}")
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for name, module in VERBS.items():
        module.add_flags(verbs.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        flags = make_parser().parse_args(arguments)
        flags.action(flags)
        sys.stdout.flush()
    except QuillaxError as error:
        log.error(f"quillax: {error}")
        return error.exit_status
    except KeyboardInterrupt as stop:
        return stop.exit_status if isinstance(stop, Stopped) else 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not (isinstance(error, OSError) or is_out_of_memory(error)):
            raise
        log.error(f"quillax: {str(error) or 'Out of memory.'}")
        return 1
    return 0


def run() -> NoReturn:
    """`main`, as a process of its own."""
    raise_on_signals()
    # Importing and tracing make millions of objects, nearly all of them kept.
    gc.set_threshold(200_000)
    # Orbax logs a traceback for each failure that it also raises.
    logging.getLogger("absl").addFilter(lambda _: False)
    # Only results go to stdout. Some native libraries print there, so theirs becomes stderr.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(2, 1)
    status = main()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # Any other failure is this host's alone, and its peers find out when it has gone.
    if status != 1 and (cluster := sys.modules.get("quillax.cluster")):
        cluster.leave()
    # Everything is written, and an unfinished compilation would hold up a normal exit.
    os._exit(status)
