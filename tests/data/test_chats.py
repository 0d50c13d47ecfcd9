import itertools
import json
import time

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quillax
from quillax.batch import UNSCORED
from quillax.chat.chat_template import chat_ids, with_template
from quillax.chat.replies import examples
from quillax.data.batching.batches import Batches
from quillax.data.batching.packing import packed, tightly_packed
from quillax.data.packed_corpus import open_data
from tests.helpers import chat, toy_config, write_lines

BYTES = quillax.load_tokenizer("bytes")
CHATML = with_template(BYTES)


def opened(path, **sections):
    settings = {"model": {"context": 128}, "data": {"validation": 0}, "train": {"batch_size": 1}}
    config = toy_config(path, **settings).updated(sections)
    return open_data(config), config


def scored_text(tokenizer, example):
    return tokenizer.spelling(itertools.compress(*example))


def test_every_layout_gives_the_same_tokens(tmp_path):
    turns = [("system", "Be brief."), ("human", "Add.\n\n1 2"), ("gpt", "3")]
    messages = [{"role": "system", "content": "Be brief."}, *chat("Add.\n\n1 2", "3")]
    records = [
        {"messages": messages},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]},
        {"conversations": [{"from": who, "value": text} for who, text in turns]},
        {"system": "Be brief.", "instruction": "Add.", "input": "1 2", "output": "3", "text": "x"},
        {"conversations": [{"from": f"{who.title()} ", "value": text} for who, text in turns]},
        {"messages": [m | {"role": m["role"].upper()} for m in messages]},
        {"prompt": messages[:2], "completion": messages[2:]},
    ]
    paths = [write_lines(tmp_path / f"{n}.jsonl", [record]) for n, record in enumerate(records)]
    (tmp_path / "array.json").write_text(json.dumps(records[3:4], indent=2), encoding="utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records[:1]), tmp_path / "table.parquet")
    paths += [tmp_path / "array.json", tmp_path / "table.parquet"]
    assert len({opened(path)[0].fingerprint for path in paths}) == 1
    assert opened(paths[3], data={"text_key": "output"})[0].packed_length is None


def test_only_replies_and_their_end_markers_are_scored():
    messages = chat("a", "one", "b", "skip", "c", "two", "unanswered")
    messages[3]["weight"] = 0
    (example,) = examples(CHATML, messages, 999)
    assert scored_text(CHATML, example) == "one<|im_end|>two<|im_end|>"
    prompt = chat_ids(CHATML, messages[:5])
    assert example.ids == [*prompt, *b"two", 258]


def test_a_template_that_rewrites_earlier_turns_gets_an_example_for_each():
    template = (
        "{% for m in messages %}{{ m.role[0] }}:"
        "{{ m.content if loop.last else m.content.split('|')[-1] }}<|im_end|>{% endfor %}"
        "{{ 'a:' if add_generation_prompt }}"
    )
    tokenizer = BYTES.used_with(chat_template=template)
    found = list(examples(tokenizer, chat("q", "hm|x", "r", "oh|y"), 999))
    assert [scored_text(tokenizer, each) for each in found] == ["hm|x<|im_end|>", "oh|y<|im_end|>"]
    assert tokenizer.decode(found[1].ids) == "u:qa:xu:ra:oh|y"


@pytest.mark.parametrize("tokenizer", [CHATML, with_template(BYTES, trains_embeddings=False)])
@given(st.lists(st.sampled_from([*BYTES.special, "<", "|", "im_end|>", "{{ 1 }}", "春", " "])))
def test_a_message_never_makes_a_control_token(tokenizer, parts):
    text = "".join(parts)
    ids, plain = chat_ids(tokenizer, chat(text)), chat_ids(tokenizer, chat("§"))
    assert [id for id in ids if id > 255] == [id for id in plain if id > 255]
    assert tokenizer.decode(ids) == tokenizer.decode(plain).replace("§", text)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for _ in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "far more"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 'x' * 99999999999 }}", "far more"),
        ("{% if %}", "template failed"),
        (None, "no chat template"),
    ],
)
def test_a_template_cannot_leave_its_sandbox(template, message):
    with pytest.raises(quillax.InputError, match=message):
        chat_ids(BYTES.used_with(chat_template=template), chat("a"))


@pytest.mark.parametrize(
    "template",
    [
        "{% set n = range(99999) %}{% for a in n %}{% for b in n %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_never_ends_is_stopped(template, monkeypatch):
    monkeypatch.setattr("quillax.chat.sandbox.MAX_SECONDS", 0.05)
    with pytest.raises(quillax.InputError, match="runs for over"):
        chat_ids(BYTES.used_with(chat_template=template), chat("a"))


def test_a_template_that_writes_the_date_gives_training_the_same_tokens_every_day():
    template = "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = BYTES.used_with(chat_template=template)
    assert tokenizer.decode(chat_ids(tokenizer, chat("a"))) == time.strftime("%Ya")
    assert next(examples(tokenizer, chat("a", "b"), 99)).ids == [*b"2025ab", 256]


def test_an_epoch_holds_every_reply_once_and_chats_do_not_meet(tmp_path):
    replies = [f"r{n}" * (1 + n % 4) for n in range(30)]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat("q", reply)} for reply in replies])
    corpus, config = opened(path)
    rows, found = len(corpus.sources[0].tokens.rows), []
    assert rows < 10
    for step in range(rows + 1, 2 * rows + 1):
        (ids, positions, segments, *_), targets = Batches(corpus, config).at(step)
        for segment in np.unique(segments):
            own = segments == segment
            assert positions[own].tolist() == list(range(own.sum()))
            assert CHATML.spelling(ids[own]).startswith("<|im_start|>user")
            found.append(CHATML.spelling(targets[own & (targets != UNSCORED)]))
    assert sorted(found) == sorted(f"{reply}<|im_end|>" for reply in replies)


def test_copies_are_held_out_together(tmp_path):
    records = [{"prompt": f"{n % 40}", "completion": "a"} for n in range(80)]
    corpus, _ = opened(write_lines(tmp_path / "a.jsonl", records), data={"validation": 0.25})
    assert [source.tokens.targets for source in corpus.sources + corpus.validation] == [120, 40]


def test_what_is_cut_or_dropped_is_counted(tmp_path, capsys):
    chats = [chat("a", "b"), chat("a", "b" * 200), chat("a" * 200, "b"), chat("a")]
    opened(write_lines(tmp_path / "a.jsonl", [{"messages": each} for each in chats]))
    assert (
        "2 chats, 111 scored tokens; 1 cut to 128 tokens, 1 dropped as too long to reach a reply, "
        "1 dropped with" in capsys.readouterr().err
    )
    with pytest.raises(quillax.InputError, match="no assistant token"):
        opened(write_lines(tmp_path / "b.jsonl", [{"messages": each} for each in chats[2:]]))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "plain"}, r"line 2: expected messages.*\['text'\]"),
        (
            {"messages": [{"role": "robot", "content": "a"}]},
            "line 2: Message 1 has the role 'robot'",
        ),
        ({"instruction": "a", "output": None}, "line 2: The content of message 2 must be text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls"),
    ],
)
def test_a_bad_record_is_refused_by_line(tmp_path, record, message):
    with pytest.raises(quillax.InputError, match=message):
        opened(write_lines(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}, record]))


@pytest.mark.parametrize("pack", [packed, tightly_packed])
@given(st.lists(st.integers(1, 10)))
def test_packing_keeps_everything_and_leaves_no_two_rows_that_would_fit_in_one(pack, lengths):
    rows = list(pack(lengths, 10))
    sizes = sorted(sum(lengths[number] for number in row) for row in rows)
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
    assert all(size <= 10 for size in sizes)
    assert len(sizes) < 2 or sizes[0] + sizes[1] > 10
