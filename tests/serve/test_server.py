import concurrent.futures
import contextlib
import http.client
import json
import re
import signal
import socket
import threading
import time

import numpy as np
import openai
import pytest

import quillax
from quillax.serve.options import ServeOptions
from quillax.serve.server import Server
from tests.helpers import chat, finish, start


@contextlib.contextmanager
def serving(model, **options):
    server = Server(model, ServeOptions(port=0, **options))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        call(server.url, "/health")
        yield server.url
    finally:
        server.stop()
        thread.join()


def client_for(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def send(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=100)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection


def call(url, path, body=None, **headers):
    with contextlib.closing(send(url, path, body, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_for_load(url, count):
    deadline = time.monotonic() + 60
    while call(url, "/health")[1]["completions"] != count:
        assert time.monotonic() < deadline


@pytest.fixture(scope="module")
def url(random_model):
    with serving(random_model) as address:
        yield address


@contextlib.contextmanager
def stalled(model):
    """Nothing is generated until this ends."""
    with model.engine._step_lock:
        yield


def test_completions_equal_the_librarys_streamed_or_not(url, random_model):
    options = {"seed": 1, "n": 2, "max_tokens": 30, "stop": ["a", "b"], "presence_penalty": 0.5}
    expected = random_model.generate(["one", "three"], **options)
    create = client_for(url).completions.create
    whole = create(model="any", prompt=["one", "three"], **options)
    assert [(c.index, c.text, c.finish_reason) for c in whole.choices] == [
        (index, each.text, each.finish_reason) for index, each in enumerate(expected)
    ]
    made = sum(len(each.token_ids) for each in expected)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, made)

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(model="any", prompt=["one", "three"], **streaming, **options)
    texts = [
        "".join(c.choices[0].text for c in chunks if c.choices[0].index == n) for n in range(4)
    ]
    assert (texts, last.usage) == ([each.text for each in expected], whole.usage)


def test_chat_equals_the_librarys_streamed_or_not(url, random_model):
    (expected,) = random_model.chat(chat("hi"), seed=2, max_tokens=12, logprobs=2)
    options = {"seed": 2, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    create = client_for(url).chat.completions.create
    (choice,) = create(model="any", messages=chat("hi"), **options).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [
        (each.bytes, each.logprob, len(each.top_logprobs)) for each in choice.logprobs.content
    ] == [([each.token_id], pytest.approx(each.logprob, abs=1e-4), 2) for each in expected.logprobs]
    parts = [c.choices[0] for c in create(model="any", messages=chat("hi"), stream=True, **options)]
    assert "".join(part.delta.content for part in parts) == expected.text
    assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", expected.finish_reason)
    assert sum(len(part.logprobs.content) for part in parts) == len(expected.token_ids)


@pytest.mark.parametrize("count", [0, 2])
def test_an_echoed_prompt_is_scored(url, random_model, count):
    prompt = "a prompt of more than one chunk, é!"
    options = {"echo": True, "logprobs": 1, "max_tokens": count, "temperature": 0}
    (choice,) = client_for(url).completions.create(model="any", prompt=prompt, **options).choices
    ids = list(prompt.encode())
    logits = random_model.reference(ids[:-1])
    expected = logits[range(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(axis=1))
    scores = choice.logprobs
    assert choice.text.startswith(prompt)
    assert (scores.token_logprobs[0], len(scores.tokens)) == (None, len(ids) + count)
    np.testing.assert_allclose(scores.token_logprobs[1 : len(ids)], expected, atol=1e-4)
    assert scores.text_offset[len(ids) - 1] == prompt.index("!")


def test_models(url):
    client = client_for(url)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("run").id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("completions", {"prompt": "a" * 65}, 400, "65 tokens.*64"),
        ("completions", {"prompt": "a", "temperature": -1}, 400, "temperature"),
        ("completions", {"prompt": "a", "max_token": 1}, 400, "max-tokens"),
        ("completions", {"prompt": "a", "logit_bias": {"1": 5}}, 400, "logit_bias"),
        ("completions", {"prompt": "a", "n": 10**9}, 400, "limit is 256"),
        ("completions", {"prompt": "a", "stream": "yes"}, 400, "stream"),
        ("completions", {"prompt": [1, 259]}, 400, "0 to 258"),
        ("completions", {"prompt": [1, [2, [3]]]}, 400, "token ids"),
        ("completions", {"prompt": {"a": 1}}, 400, "must be text"),
        ("completions", {}, 400, "prompt is missing"),
        ("completions", b"\xff{", 400, "JSON"),
        pytest.param("completions", b'{"a":' + b"[" * 10**5, 400, "JSON", id="deep"),
        pytest.param("completions", b" " * (2**22 + 1), 413, "size", id="large"),
        ("chat/completions", {"messages": "hi"}, 400, "messages must be a list"),
        ("chat/completions", {"messages": chat("a"), "tools": [{}]}, 400, "tools"),
        ("embeddings", {}, 404, "Not Found"),
        ("completions", None, 405, "Not Allowed"),
    ],
)
def test_errors_have_openais_shape(url, path, body, status, message):
    found, reply = call(url, f"/v1/{path}", body)
    assert (found, reply["error"]["type"]) == (status, "invalid_request_error")
    assert re.search(message, reply["error"]["message"])


def test_other_websites_are_refused(url):
    body, port = {"prompt": "a", "max_tokens": 1}, url.rpartition(":")[2]
    assert call(url, "/v1/completions", body, Origin=url)[0] == 200
    for origin in "https://site.example", "null", "http://127.0.0.1:1":
        assert call(url, "/v1/completions", body, Origin=origin)[0] == 403
    rebound = f"site.example:{port}"
    assert call(url, "/v1/completions", body, Host=rebound, Origin=f"http://{rebound}")[0] == 403
    assert call(url, "/v1/models", Host=f"localhost:{port}")[0] == 200


def test_a_key_is_needed_beyond_loopback_and_then_checked(random_model):
    for options in {"host": "0.0.0.0"}, {"host": ""}, {"host": "0.0.0.0", "api_key": ""}:
        with pytest.raises(quillax.InputError, match="key"):
            ServeOptions(**options)
    with serving(random_model, api_key="secret") as url:
        assert client_for(url, "secret").models.list().data
        assert (call(url, "/health")[0], call(url, "/v1/completions", {"prompt": "a"})[0]) == (
            200,
            401,
        )
        with pytest.raises(openai.AuthenticationError):
            client_for(url, "secre").models.list()
        with pytest.raises(quillax.InputError, match="Cannot listen"):
            Server(random_model, ServeOptions(port=url.rpartition(":")[2]))


def test_a_full_queue_refuses_and_hanging_up_makes_room(random_model):
    with serving(random_model, max_queue=3) as url:
        with stalled(random_model):
            waiting = [
                send(url, "/v1/completions", {"prompt": "a", "n": 1 + n, "stream": n > 0})
                for n in (0, 1)
            ]
            wait_for_load(url, 3)
            jobs = list(random_model.engine.waiting)
            assert call(url, "/v1/completions", {"prompt": "a"})[0] == 429
            [connection.close() for connection in waiting]
            wait_for_load(url, 0)
        assert call(url, "/v1/completions", {"prompt": "a"})[0] == 200
    assert [job.ids for job in jobs] == [[97]] * 3


def test_many_clients_get_the_answers_that_they_would_alone(url, random_model):
    def options(n):
        return {"seed": n, "max_tokens": 5 + n % 40, "top_p": 1 / (1 + n % 3), "ignore_eos": True}

    def client(n):
        body = {"prompt": f"client {n}", **options(n)}
        if n % 4 == 0:
            with contextlib.closing(
                send(url, "/v1/completions", body | {"stream": True})
            ) as connection:
                return connection.getresponse().read(5)
        if n % 4 == 1:
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as raw:
                raw.sendall(b"\x00rubbish\r\n\r\n")
        return call(url, "/v1/completions", body)[1]["choices"][0]["text"]

    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(client, range(64)))
    wait_for_load(url, 0)
    assert answers == [
        random_model.generate(f"client {n}", **options(n))[0].text if n % 4 else b"data:"
        for n in range(64)
    ]


def test_a_failed_step_fails_its_requests_and_not_the_server(url, random_model, monkeypatch):
    def exhausted(*_, **__):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    with monkeypatch.context() as patch:
        patch.setattr(random_model.engine.programs, "decode", exhausted)
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            client_for(url).completions.create(model="any", prompt="a")
    assert call(url, "/v1/completions", {"prompt": "a"})[0] == 200


@pytest.mark.slow
def test_the_command_finishes_its_requests_on_sigterm(random_model):
    process = start("serve", random_model.folder, "--port=0", env={"QUILLAX_API_KEY": "secret"})
    try:
        url = next(line for line in process.stderr if "Serving" in line).split()[-1]
        body = {"prompt": "a", "n": 4, "stream": True, "ignore_eos": True}
        response = send(url, "/v1/completions", body, Authorization="Bearer secret").getresponse()
    finally:
        process.send_signal(signal.SIGTERM)
    assert response.read().endswith(b"data: [DONE]\n\n")
    assert finish(process, 143) == ("", "")
