"""A chat template's variables, from the server and from the command line."""

import io
import json
import sys

import pytest

import quillax
from quillax.cli import main
from tests.helpers import chat, random_run
from tests.serve.test_server import call, serving

TEMPLATE = "{{ tone }}{% for m in messages %}{{ m.content }}{% endfor %}"
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template") / "run"
    random_run(folder, quillax.load_tokenizer("bytes").used_with(chat_template=TEMPLATE), layers=1)
    return folder


def test_the_server_passes_them_to_the_template(run):
    model = quillax.load(run, "float32")
    (expected,) = model.generate("dry q", **GREEDY)
    body = {"messages": chat("q"), **GREEDY}
    with serving(model) as url:
        path = "/v1/chat/completions"
        _, reply = call(url, path, body | {"chat_template_kwargs": {"tone": "dry "}})
        status, refusal = call(url, path, body | {"chat_template_kwargs": ["dry"]})
    assert reply["choices"][0]["message"]["content"] == expected.text
    assert reply["usage"]["prompt_tokens"] == len("dry q")
    assert status == 400 and "must be an object" in refusal["error"]["message"]


def test_the_chat_command_passes_them_to_the_template(run, monkeypatch, capsys):
    with_tone, without = quillax.load(run, "float32").generate(["dry q", "q"], **GREEDY)
    assert with_tone.token_ids != without.token_ids
    command = ["chat", str(run), "--precision=float32", "--temperature=0", "--max-tokens=8"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"q\n")))
    assert main([*command, "--json", "--chat-template-kwargs", '{"tone": "dry "}']) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == with_tone.token_ids

    for malformed in "{tone}", "[1]":
        assert main([*command, "--chat-template-kwargs", malformed]) == 2
        assert "--chat-template-kwargs" in capsys.readouterr().err
