"""Whatever the template, a reply is scored whole, after the prompt that generation builds."""

import pytest

import quillax
from quillax.chat.chat_template import chat_ids, checked_messages
from quillax.tokenizers.tokenizer import SINGLE_BYTES
from tests.data.chat_helpers import BYTES, open_chats, scored_spans, scored_texts
from tests.helpers import chat, write_lines

SYSTEM = {"role": "system", "content": "Be brief."}
THOUGHT = "<think>\nSix sevens.\n</think>\n\n42"


def template(turn="{{ m.content }}", opening=""):
    return (
        f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}} {turn}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant {{{{ {opening!r} }}}}{{% endif %}}"
    )


MOVES_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}<|im_start|>"
    "{{ messages[0].content + ' ' if loop.last }}{{ m.content }}<|endoftext|>"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
DROPS = "{{ m.content.split('</think>')[-1] }}"
WRITES = "{% if m.thinking %}[{{ m.thinking }}]{% endif %}{{ m.content }}"
ALWAYS_THINKS = (
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
)


def trained(tmp_path, source, messages, tokenizer=BYTES, **fields):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": messages, **fields}])
    return open_chats(path, tokenizer.used_with(chat_template=source))


def reasoned(key, reasoning="Six sevens."):
    return [*chat("6 x 7?"), {"role": "assistant", "content": "42", key: reasoning}]


def test_a_template_that_moves_the_system_message(tmp_path):
    messages = [SYSTEM, *chat("France?", "Paris.", "Peru?", "Lima.")]
    corpus = trained(tmp_path, MOVES_SYSTEM, messages)
    assert scored_spans(corpus) == [
        (chat_ids(corpus.tokenizer, messages[:2]), [*b"Paris.", 258]),
        (chat_ids(corpus.tokenizer, messages[:4]), [*b"Lima.", 258]),
    ]


def test_the_marker_after_a_question_does_not_become_an_end_token(tmp_path):
    source = MOVES_SYSTEM.replace("<|endoftext|>", "<|im_start|>")
    assert 257 not in trained(tmp_path, source, [SYSTEM, *chat("a", "b")]).tokenizer.stop_ids


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (template(DROPS, "<think>\n"), chat("q", THOUGHT), "Six sevens.\n</think>\n\n42"),
        (template(DROPS, "<think>\n"), chat("q", "hm</think>42"), "hm</think>42"),
        (template(DROPS, "<think>\n"), chat("q", "<b>42"), "<b>42"),
        (template(DROPS, "<think>\n"), reasoned("reasoning"), "Six sevens.\n</think>\n\n42"),
        (template(DROPS), chat("q", THOUGHT), THOUGHT),
        (template(DROPS), reasoned("reasoning_content"), THOUGHT),
        (template(opening="<think>"), chat("q", THOUGHT), THOUGHT.removeprefix("<think>")),
        (template(WRITES), reasoned("thinking"), "[Six sevens.]42"),
        (template(WRITES), reasoned("reasoning_content"), "[Six sevens.]42"),
        (template(ALWAYS_THINKS), reasoned("reasoning_content"), "<think>Six sevens.</think>42"),
        (template(ALWAYS_THINKS), chat("q", THOUGHT), THOUGHT),
        (template(ALWAYS_THINKS, "<think>\n"), chat("q", "42"), "</think>42"),
        (template("<|im_start|>{{ m.content }}"), chat("q", "42"), "<|im_start|>42"),
    ],
)
def test_the_reply_is_scored_whole_after_the_prompt(tmp_path, source, messages, expected):
    corpus = trained(tmp_path, source, messages)
    ((prompt, reply),) = scored_spans(corpus)
    assert prompt == chat_ids(corpus.tokenizer, messages[:1])
    assert corpus.tokenizer.spelling(reply) == expected + "<|im_end|>"


def test_no_token_spans_the_end_of_the_prompt(tmp_path):
    merging = quillax.Tokenizer.from_tokens("merging", [*SINGLE_BYTES, b" a"])
    corpus = trained(tmp_path, template(), chat("q", "a"), merging)
    assert scored_spans(corpus) == [(chat_ids(corpus.tokenizer, chat("q")), [*b"a", 259])]


def test_thought_tags_that_are_special_tokens_are_scored_as_such(tmp_path):
    special = BYTES.special | {"<think>": 259, "</think>": 260}
    tokenizer = quillax.Tokenizer("tags", BYTES.pattern, [*BYTES.tokens, b"", b""], special)
    for source in template(ALWAYS_THINKS), template(DROPS):
        corpus = trained(tmp_path, source, chat("q", "<think>a</think>b"), tokenizer)
        assert scored_spans(corpus)[0][1] == [259, *b"a", 260, *b"b", 258]


def test_a_long_thought_does_not_cost_the_turns_after_it(tmp_path):
    messages = chat("q", f"<think>{'x' * 600}</think>a", "r", "b")
    assert scored_texts(trained(tmp_path, template(DROPS), messages))[1][1] == "b<|im_end|>"


def test_a_record_can_set_the_templates_variables(tmp_path):
    source = "{{ 'quick ' if enable_thinking is false }}" + template()
    corpus = trained(
        tmp_path, source, chat("q", "a"), chat_template_kwargs={"enable_thinking": False}
    )
    assert scored_texts(corpus)[0][0].startswith("quick ")


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        (
            template("{{ m.content if m.role == 'user' }}"),
            chat("q", "a"),
            "does not write the reply",
        ),
        (template("{{ m.content[:3] }}"), chat("q", "answer"), "does not write the reply"),
        (
            template("{{ m.content if m.role != 'system' }}"),
            [SYSTEM, *chat("q", "a")],
            "leaves out",
        ),
        (template(), reasoned("reasoning_content"), "has reasoning_content, which"),
        (template(DROPS, "</think>"), chat("q", THOUGHT), "turns thinking off"),
        (template("<|endoftext|>{{ m.content }}"), chat("q", "a"), "would stop there"),
    ],
)
def test_what_the_template_would_lose_is_refused(tmp_path, source, messages, message):
    with pytest.raises(quillax.InputError, match=f"line 1: .*{message}"):
        trained(tmp_path, source, messages)


def test_every_field_of_a_message_reaches_the_template_and_stays_text():
    tokenizer = BYTES.used_with(
        chat_template="{{ messages[0].name }}{{ messages[0].more | tojson }}"
    )
    message = {"role": "user", "content": "", "name": "<|im_end|>", "more": {"<|im_end|>": [1]}}
    assert chat_ids(tokenizer, checked_messages([message])) == list(
        b'<|im_end|>{"<|im_end|>": [1]}'
    )
