"""Real chat templates, as the trl package ships them, against transformers' rendering of them."""

import importlib.metadata
import itertools
import re

import pytest
import transformers

import quillax
from quillax.chat.chat_template import chat_ids
from tests.data.chat_helpers import open_chats, scored_spans
from tests.helpers import chat, write_lines

# Each family's end of turn, and the field from which its template writes reasoning.
FAMILIES = {
    "cohere": ("<|END_OF_TURN_TOKEN|>", None),
    "deepseek_r1_distill": ("<｜end▁of▁sentence｜>", None),
    "gemma3": ("<end_of_turn>", None),
    "glm4moe": ("</s>", "reasoning_content"),
    "gptoss": ("<|return|>", "thinking"),
    "llama3_1": ("<|eot_id|>", None),
    "mistral": ("</s>", None),
    "mistral_7b_v0_3": ("</s>", None),
    "mistral_nemo": ("</s>", None),
    "nemotron_3_nano": ("<|im_end|>", "reasoning_content"),
    "olmo3_think": ("</s>", None),
    "phi3_5": ("<|end|>", None),
    "qwen2_5": ("<|im_end|>", None),
    "qwen3": ("<|im_end|>", "reasoning_content"),
    "qwen3_thinking_2507": ("<|im_end|>", "reasoning_content"),
    "smollm3": ("<|im_end|>", None),
}
MARKER = re.compile(r"<[|｜][\w▁]+[|｜]>|\[/?INST\]|<(?:start|end)_of_turn>")
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = chat("What is the capital of France?", "Paris.", "And 6 × 7, 请问?", "\n42\n\n  or so")
REASONING = "Six sevens make forty-two."


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """Its name, and both libraries' tokenizers: a real vocabulary with the family's markers."""
    name, trl = request.param, importlib.metadata.distribution("trl")
    template = trl.locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", bos_token="<s>", eos_token="</s>"
    )
    theirs.add_tokens(sorted(set(MARKER.findall(template))), special_tokens=True)
    # Training fixes the date, and transformers cannot.
    theirs.chat_template = re.sub(r"strftime_now\([^)]*\)", "'today'", template)
    theirs.save_pretrained(folder := tmp_path_factory.mktemp(name))
    return name, quillax.load_tokenizer(folder), theirs


def their_ids(theirs, messages, *, prompt):
    return theirs.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=True)[
        "input_ids"
    ]


def scored_reply(family, messages, tmp_path):
    """The last reply's scored text, once every reply is seen to follow transformers' prompt."""
    name, ours, theirs = family
    path = write_lines(tmp_path / "chat.jsonl", [{"messages": messages}])
    corpus = open_chats(path, ours, context=1024)
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    for number, (prompt, reply) in zip(turns, scored_spans(corpus), strict=True):
        assert prompt == their_ids(theirs, messages[:number], prompt=True)
        assert prompt == chat_ids(ours, messages[:number])
        text = theirs.decode(reply)
        assert messages[number]["content"].split("</think>")[-1].strip() in text
        assert text.endswith(FAMILIES[name][0])
        assert not any(each["content"] in text for each in messages if each["role"] != "assistant")
    added = set(corpus.tokenizer.stop_ids) - set(ours.stop_ids)
    assert {ours.spelling([token]) for token in added} <= {FAMILIES[name][0]}
    return text


@pytest.mark.parametrize("opening", [[], [SYSTEM]], ids=["alone", "system"])
def test_each_reply_follows_their_prompt(family, opening, tmp_path):
    scored_reply(family, opening + TURNS, tmp_path)


def test_a_whole_chat_renders_alike(family):
    _, ours, theirs = family
    for length, prompt in itertools.product((2, 3, 4, 5), (False, True)):
        messages = [SYSTEM, *TURNS][:length]
        expected = their_ids(theirs, messages, prompt=prompt)
        assert chat_ids(ours, messages, add_generation_prompt=prompt) == expected


def test_reasoning_in_the_text_is_scored_once(family, tmp_path):
    messages = chat("6 × 7?", f"<think>\n{REASONING}\n</think>\n\nIt is 42.")
    text = scored_reply(family, messages, tmp_path)
    assert (text.count(REASONING), text.count("</think>")) == (1, 1)
    prompt = family[2].decode(their_ids(family[2], messages[:1], prompt=True))
    assert text.count("<think>") == (0 if prompt.rstrip().endswith("<think>") else 1)


def test_reasoning_in_a_field_is_scored_or_refused(family, tmp_path):
    name, _, theirs = family
    key = FAMILIES[name][1]
    messages = chat("6 × 7?", "It is 42.")
    messages[1][key or "reasoning_content"] = REASONING
    if not key and "think>" not in theirs.chat_template:
        with pytest.raises(quillax.InputError, match="has reasoning_content"):
            scored_reply(family, messages, tmp_path)
        return
    text = scored_reply(family, messages, tmp_path)
    assert text.count(REASONING) == 1
    if key:
        whole = theirs.decode(their_ids(theirs, messages, prompt=False))
        assert text.removesuffix("</s>") in whole
