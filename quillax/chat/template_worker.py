"""The program that renders chat templates. `sandbox.py` starts it, and sends it lines of JSON.

It imports nothing of Quillax, so that it starts quickly and small.
"""

import datetime
import functools
import json
import re
import resource
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

MAX_ADDED_CHARACTERS = 2**20
MAX_ADDED_BYTES = 2**26
# A template may copy its input many times, and Python may keep four bytes a character.
BYTES_PER_CHARACTER_GIVEN = 32


def main() -> None:
    for line in sys.stdin.buffer:
        request = json.loads(line)
        usual = resource.getrlimit(resource.RLIMIT_AS)
        _limit_memory(MAX_ADDED_BYTES + BYTES_PER_CHARACTER_GIVEN * len(line))
        # The signal ends this process, even in the middle of one long operation.
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        answer: dict[str, Any]
        try:
            answer = {"texts": [_rendered(request, each) for each in request["variables"]]}
        except MemoryError:
            answer = {"error": "it builds far more than it is given"}
        except Exception as error:  # A template is a program, and can raise anything.
            answer = {"error": f"{error!s:.300}"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual)
        print(json.dumps(answer), flush=True)


def _limit_memory(added: int) -> None:
    """Let the address space grow by `added` bytes. Only Linux enforces such a limit."""
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_bytes().split()[0])
        wanted = pages * resource.getpagesize() + added
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY or wanted < soft:
            resource.setrlimit(resource.RLIMIT_AS, (wanted, hard))


def _rendered(request: dict[str, Any], variables: dict[str, Any]) -> str:
    moment = datetime.datetime.fromisoformat(request["now"])
    room = MAX_ADDED_CHARACTERS + 4 * len(str(variables))
    pieces = []
    for piece in _compiled(request["source"]).generate(variables, strftime_now=moment.strftime):
        if (room := room - len(piece)) < 0:
            raise ValueError("it writes far more than it is given")
        pieces.append(piece)
    return "".join(pieces)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    """With the options, filters and functions that transformers gives a template."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _refuse
    # A power fills the memory so slowly that only the time limit would stop it.
    sandbox.intercepted_binops = frozenset(["**"])
    sandbox.binop_table["**"] = lambda *_: _refuse("it may not take powers")
    # transformers' own `generation` block only marks the assistant's text.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))


if __name__ == "__main__":
    main()
