import concurrent.futures
import os
import signal
import tracemalloc

import pytest

import quillax
from quillax.chat import sandbox
from quillax.chat.chat_template import chat_ids
from tests.data.chat_helpers import BYTES
from tests.helpers import chat

ECHO = BYTES.used_with(chat_template="{{ messages[0].content }}")
MEGABYTE = "{% set m = 'x' * 1000000 %}"


def doubling(start, step):
    return (
        f"{{% set ns = namespace(v={start}) %}}"
        f"{{% for _ in range(28) %}}{{% set ns.v = {step} %}}{{% endfor %}}"
    )


@pytest.mark.parametrize(
    "template",
    [
        doubling("'x'", "ns.v ~ ns.v"),
        doubling("'x'", "ns.v + ns.v"),
        doubling("'x'", "ns.v.replace('x', 'xx')"),
        "{{ ('x' | center(300000000))[0] }}",
        "{{ 'x'.ljust(300000000)[0] }}",
        "{{ ('%300000000d' % 1)[0] }}",
        "{{ '{:300000000}'.format(1)[0] }}",
        "{{ [1] | tojson(indent=300000000) | length }}",
        "{{ [1] | batch(40000000, 0) | first | length }}",
        MEGABYTE + "{{ range(300) | join(m) | length }}",
        MEGABYTE + "{% set v %}{% for _ in range(300) %}{{ m }}{% endfor %}{% endset %}",
    ],
)
def test_a_huge_value_is_refused_however_it_is_built(template):
    tracemalloc.start()
    try:
        with pytest.raises(quillax.InputError, match="far more than it is given"):
            chat_ids(BYTES.used_with(chat_template=template), chat("a"))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert chat_ids(ECHO, chat("a")) == [*b"a"]


def test_one_long_operation_is_stopped(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    template = "{{ ([[0] * 10] * 20000) | sum(start=[]) | length }}"
    with pytest.raises(quillax.InputError, match="runs for over"):
        chat_ids(BYTES.used_with(chat_template=template), chat("a"))


def test_the_limits_grow_with_the_messages():
    assert len(chat_ids(ECHO, chat("x" * 3_000_000))) == 3_000_000


def test_threads_get_their_own_texts_and_a_killed_renderer_is_replaced():
    chat_ids(ECHO, chat("a"))
    os.kill(sandbox._WORKER._process.pid, signal.SIGTERM)
    texts = [str(number) * number for number in range(1, 100)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda text: ECHO.decode(chat_ids(ECHO, chat(text))), texts)
    assert list(found) == texts
