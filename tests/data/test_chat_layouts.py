"""Each field of a record is honoured, refused, or named as unread."""

import json

import pytest

import quillax
from tests.data.chat_helpers import open_chats, scored_texts
from tests.helpers import chat, write_lines

ALPACA = {"instruction": "q", "output": "a"}


def read(tmp_path, *records):
    return open_chats(write_lines(tmp_path / "a.jsonl", records))


def replies(corpus):
    return sorted(reply.removesuffix("<|im_end|>") for _, reply in scored_texts(corpus))


def two_turns(**first_reply):
    messages = chat("p", "one", "q", "two")
    messages[1] |= first_reply
    return {"messages": messages}


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        (ALPACA | {"input": float("nan"), "system": float("nan")}, chat("q", "a")),
        (ALPACA | {"input": None, "tools": "[]", "images": [], "history": ""}, chat("q", "a")),
        (ALPACA | {"input": " "}, chat("q", "a")),
        (ALPACA | {"input": "[]"}, chat("q\n\n[]", "a")),
        (ALPACA | {"input": 0}, chat("q\n\n0", "a")),
        (ALPACA | {"input": "i", "context": "c"}, chat("q\n\ni\n\nc", "a")),
        ({"instruction": None, "input": "i", "output": 42}, chat("i", "42")),
        (ALPACA | {"history": [["p", "b"]]}, chat("p", "b", "q", "a")),
        ({"query": "q", "response": "a", "history": "[['p', 'b']]"}, chat("p", "b", "q", "a")),
        (ALPACA | {"system_prompt": "s"}, [{"role": "system", "content": "s"}, *chat("q", "a")]),
        ({"question": "q", "answer": "a"}, chat("q", "a")),
        ({"Instruction ": "q", "OUTPUT": "a"}, chat("q", "a")),
        ({"conversation": [{"human": "q", "assistant": "a"}]}, chat("q", "a")),
        ({"prompt": chat("q"), "completion": "a"}, chat("q", "a")),
        ({"prompt": "q", "completion": json.dumps(chat("x"))}, chat("q", json.dumps(chat("x")))),
        ({"messages": json.dumps(chat("q", "a"))}, chat("q", "a")),
        (
            {"messages": chat("q", "a"), "chosen": chat("q", "a"), "rejected": chat("q", "b")},
            chat("q", "a"),
        ),
        (
            {"system": "other", "messages": [{"role": "system", "content": "s"}, *chat("q", "a")]},
            [{"role": "system", "content": "s"}, *chat("q", "a")],
        ),
    ],
)
def test_a_record_is_read_as_its_own_tool_reads_it(tmp_path, record, messages):
    chatml = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    spans = scored_texts(read(tmp_path, record))
    assert "".join(spans[-1]) + "\n" == chatml
    assert len(spans) == len(messages) // 2


@pytest.mark.parametrize("key", ["label", "kto_tag", "weight"])
@pytest.mark.parametrize(("bad", "good"), [(False, True), (0, 1), ("FALSE", "True"), (0.0, 1.0)])
def test_an_answer_marked_bad_is_not_trained(tmp_path, key, bad, good, capsys):
    records = (
        {"prompt": "q", "completion": text, key: mark}
        for text, mark in [("no", bad), ("yes", good)]
    )
    assert replies(read(tmp_path, *records)) == ["yes"]
    assert "leave out of the loss: 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "record",
    [
        *(two_turns(**{key: False}) for key in ("weight", "loss", "train", "training")),
        two_turns(loss_scale=0.0),
        two_turns() | {"label": True},
        {"prompt": chat("p", "one", "q"), "completion": chat("q", "two")[1:]},
    ],
)
def test_a_turn_that_is_only_context_is_read_but_not_scored(tmp_path, record):
    ((prompt, reply),) = scored_texts(read(tmp_path, record))
    assert "one<|im_end|>" in prompt
    assert reply == "two<|im_end|>"


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "'chosen' gives a preference"),
        (ALPACA | {"rejected_response": "b"}, "'rejected_response'"),
        (two_turns() | {"tools": '[{"name": "f"}]'}, "'tools'"),
        (two_turns() | {"images": ["a.png"]}, "'images'"),
        (two_turns() | {"documents": [{"text": "d"}]}, "'documents'"),
        (two_turns() | {"completion_mask": [0, 1]}, "'completion_mask'"),
        (two_turns() | {"chat_template_kwargs": {"messages": 1}}, "cannot set messages"),
        (ALPACA | {"label": "bad"}, "label is 'bad'"),
        (ALPACA | {"question": "another"}, "'question' holds text"),
        (ALPACA | {"history": ["ab"]}, "history must be"),
        ({"messages": chat("p", "b", "q"), "response": "a"}, "'response' holds text"),
        ({"messages": '[{"role": "user", "cont'}, "cut short"),
        (two_turns(mask=True), "has mask"),
        (two_turns() | {"loss_mask": [0, 1]}, "'loss_mask'"),
        (ALPACA | {"reasoning_content": "r"}, "reasoning_content, which the chat template"),
        (two_turns(weight=0.5), "weight of message 2 is 0.5"),
        (two_turns(loss_scale=2), "loss_scale of message 2"),
        (two_turns(train_detail=[{"train": False}]), "train_detail"),
        (two_turns(content=[{"type": "text", "text": "a", "train": False}]), "a part with train"),
        (two_turns(content=[{"type": "reasoning", "text": "a"}]), "must be text"),
        (two_turns(role="user", training=True), "only replies"),
    ],
)
def test_a_meaning_that_cannot_be_honoured_is_refused_by_name(tmp_path, record, named):
    with pytest.raises(quillax.InputError, match=f"line 1: .*{named}"):
        read(tmp_path, record)


def test_a_row_with_no_answer_yet_does_not_teach_silence(tmp_path, capsys):
    assert replies(read(tmp_path, ALPACA, ALPACA | {"output": ""})) == ["a"]
    assert "blank answers left out: 1" in capsys.readouterr().err


def test_unread_fields_are_named_once(tmp_path, capsys):
    read(
        tmp_path, *[two_turns(name="Al") | {"id": n, "prompt": "p", "none": None} for n in range(3)]
    )
    assert capsys.readouterr().err.count("not read: 'id', 'prompt', 'name'.") == 1


def test_a_corpus_with_questions_beside_its_text_is_still_text(tmp_path):
    record = {"text": "plain " * 200, "question": "q", "answer": "a", "conversation": "[a] b"}
    assert read(tmp_path, record).packed_length is None


@pytest.mark.parametrize("flag", [{"label": False}, {"loss_mask": 0}])
def test_a_reply_that_is_marked_bad_is_not_scored(tmp_path, flag):
    assert replies(read(tmp_path, two_turns(**flag))) == ["two"]
