"""Running a stranger's Jinja template, within limits on its output and its time."""

import functools
import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from quillax.errors import InputError

MAX_ADDED_CHARACTERS = 2**20
MAX_SECONDS = 5.0

_DEADLINE = "the deadline"  # No template can spell this name, so none can move it.


def rendered(source: str, names: Mapping[str, Any], given: int) -> Iterator[str]:
    """The template's output, of which `given` characters may come from `names`."""
    room, deadline = MAX_ADDED_CHARACTERS + given, time.thread_time() + MAX_SECONDS
    try:
        for piece in _compiled(source).generate({**names, _DEADLINE: deadline}):
            if (room := room - len(piece)) < 0:
                raise ValueError("it writes far more than it is given")
            yield piece
    except Exception as error:  # A template is a program, and can raise anything.
        raise InputError(f"The model's chat template failed: {error!s:.300}") from None


def _check_time(context: Mapping[str, Any]) -> None:
    if time.thread_time() > context[_DEADLINE]:
        raise ValueError(f"it runs for over {MAX_SECONDS:g} seconds")


def _product(a: Any, b: Any) -> Any:
    """One repetition could fill the memory before any output is counted."""
    sizes = (len(each) if isinstance(each, Sequence) else abs(each) for each in (a, b))
    if math.prod(sizes) > MAX_ADDED_CHARACTERS:
        raise ValueError("it writes far more than it is given")
    return a * b


@functools.lru_cache(8)
def _compiled(source: str) -> Any:
    """With the options, filters and functions that transformers gives a template."""
    import jinja2.sandbox
    from jinja2 import nodes

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    sandbox.intercepted_binops = frozenset(["*", "**"])
    sandbox.binop_table |= {"*": _product, "**": lambda *_: refuse("it may not take powers")}
    # transformers' own `generation` block only marks the assistant's text.
    tree = sandbox.parse(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", source))
    # Only these can repeat work. Each pass through one looks at the clock.
    sandbox.filters["check_time"] = _check_time
    look = nodes.Filter(nodes.ContextReference(), "check_time", [], [], None, None)
    repeated: Any = nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block
    for node in list(tree.find_all(repeated)):
        node.body.insert(0, nodes.ExprStmt(look, lineno=node.lineno))
    return sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
