"""Each layout of chats gives the same tokens from every kind of file."""

import csv
import json

import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest

import quillax
from quillax.chat.chat_template import chat_ids
from quillax.cli import main
from quillax.data.packed_corpus import open_data
from quillax.data.reading.sources import following_rules
from tests.data.chat_helpers import BYTES, open_chats, scored_spans, scored_texts
from tests.helpers import chat, toy_config, write_lines

EXCHANGES = [
    ('Say "it\'s", then; stop.', "春\tone\n[two]\\n"),
    ("array(1, dtype=x)", "nan"),
    ("6 x 7", "42"),
]
HISTORY = [["Hi, 'you'", "Hello"], ["More", "Yes"]]


def messages(question, answer):
    return chat(*HISTORY[0], *HISTORY[1], question, answer)


LAYOUTS = {
    "openai": lambda q, a: {"messages": messages(q, a)},
    "sharegpt": lambda q, a: {
        "conversations": [
            {
                "from": {"user": "human", "assistant": "gpt"}[m["role"]],
                "value": m["content"],
                "weight": None,
            }
            for m in messages(q, a)
        ],
        "system": None,
    },
    "alpaca": lambda q, a: {"instruction": q, "input": None, "output": a, "history": HISTORY},
    "swift": lambda q, a: {"query": q, "response": a, "history": HISTORY},
    "trl": lambda q, a: {
        "prompt": chat(*HISTORY[0][:1]),
        "completion": messages(q, a)[1:],
        "weight": 1,
    },
}


def as_numpy_prints(value):
    """As a list is after pandas has read it from Parquet."""
    array = np.empty(len(value), object)
    for number, each in enumerate(value):
        array[number] = np.array(each, object) if isinstance(each, list) else each
    return str(array)


def table(spell, delimiter=",", encoding="utf-8"):
    def write(path, records):
        with path.open("w", newline="", encoding=encoding) as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow(name.title() for name in records[0])
            for record in records:
                writer.writerow(spell(v) if isinstance(v, list) else v for v in record.values())
            writer.writerow([""] * len(records[0]))

    return write


def columnar(write):
    return lambda path, records: write(pyarrow.Table.from_pylist(records), path)


FORMS = {
    "a.jsonl": write_lines,
    "jsonl.txt": write_lines,
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=2), "utf-8-sig"),
    "a.parquet": columnar(pyarrow.parquet.write_table),
    "a.arrow": columnar(pyarrow.feather.write_feather),
    "json.csv": table(json.dumps, ";", "utf-8-sig"),
    "python.csv": table(repr),
    "numpy.csv": table(as_numpy_prints),
    "a.tsv": table(json.dumps, "\t"),
    "excel.txt": table(json.dumps, "\t", "utf-16"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_every_layout_in_every_form(tmp_path, layout, form):
    records = [{"id": n} | LAYOUTS[layout](*pair) for n, pair in enumerate(EXCHANGES)]
    FORMS[form](tmp_path / form, records)
    corpus = open_chats(tmp_path / form)
    replies = [answer for _, answer in EXCHANGES + HISTORY * len(EXCHANGES)]
    found = sorted(reply for _, reply in scored_texts(corpus))
    assert found == sorted(f"{reply}<|im_end|>" for reply in replies)
    clean = write_lines(tmp_path / "clean.jsonl", [{"messages": messages(*e)} for e in EXCHANGES])
    assert corpus.fingerprint == open_chats(clean).fingerprint


def test_prose_that_begins_with_such_words_is_text(tmp_path):
    (tmp_path / "a.txt").write_text("Question, answer, and then silence.\n" * 50)
    assert open_chats(tmp_path / "a.txt").packed_length is None


def test_pairs_are_read_from_tables(tmp_path):
    records = [{"source": "one, two", "target": "1 2"}, {"source": "three", "target": 3}]
    table(repr)(tmp_path / "a.csv", records)
    model = {"architecture": "encoder-decoder"}
    paths = tmp_path / "a.csv", write_lines(tmp_path / "a.jsonl", records)
    found = {
        open_data(toy_config(p, model=model, data={"validation": 0})).fingerprint for p in paths
    }
    assert len(found) == 1


def test_a_dataset_folder_of_chats_trains_on_train_and_validates_on_validation(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "README.md").write_text("# A card\n")
    for split in "train", "validation", "test":
        path = tmp_path / "data" / f"{split}-00000-of-00001.parquet"
        FORMS["a.parquet"](path, [{"messages": chat("q", split)}])
    corpus = open_chats(tmp_path, validation=None)
    assert [reply for _, reply in scored_texts(corpus)] == ["train<|im_end|>"]
    assert [source.tokens.targets for source in corpus.validation] == [len("validation") + 1]


def test_a_run_of_the_first_release_keeps_its_tokens(tmp_path, capsys):
    """The fingerprint is the one that the release gave."""
    records = [
        {"instruction": "q", "input": float("nan"), "output": "a", "history": HISTORY},
        {"prompt": "q", "completion": "bad", "label": False, "tools": ["f"]},
        {
            "system": "s",
            "conversations": [
                {"from": "human", "value": "q"},
                {"from": "gpt", "value": "<think>a</think>b"},
            ],
        },
    ]
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content.split('</think>')[-1] }}<|im_end|>"
        "{% endfor %}{{ 'assistant <think>' if add_generation_prompt }}"
    )
    path = write_lines(tmp_path / "a.jsonl", records)
    with following_rules(1):
        assert (
            open_chats(path, BYTES.used_with(chat_template=template)).fingerprint
            == "b4fe662b8bfadbe9"
        )
    assert capsys.readouterr().err.count("a new run would read it differently") == 1


RENDERED = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"


@pytest.mark.parametrize("text", [RENDERED, f"<|endoftext|>{RENDERED}x", "Q: q\nA: a<|im_end|>"])
def test_a_rendered_chat_is_refused_wherever_it_is(tmp_path, text):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "plain " * 200}, {"text": text}])
    with pytest.raises(
        quillax.InputError, match=r"document 2 spells .* --data.special-tokens parse"
    ):
        open_chats(path)


def test_a_setting_says_whether_markers_are_markers(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": f"{RENDERED}<|endoftext|>"}] * 20)
    parsed, spelled = (open_chats(path, special_tokens=each) for each in ("parse", "text"))
    chatml = [257, *b"user\nq", 258, 10, 257, *b"assistant\na", 258, 10]
    assert next(parsed.sources[0].tokens.blocks()).tolist() == [256, *chatml] * 20
    assert 258 in parsed.tokenizer.stop_ids and parsed.tokenizer.usage.chat_template
    assert next(spelled.sources[0].tokens.blocks()).max() == 256
    with pytest.raises(quillax.InputError, match="spells"):  # The cache does not hide it.
        open_chats(path)


@pytest.mark.parametrize("completion", ["a", "a<|im_end|>\n"])
def test_a_rendered_prompt_is_refused_or_read_with_no_template(tmp_path, completion):
    prompt = RENDERED.removesuffix("a<|im_end|>\n")
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": completion}])
    with pytest.raises(quillax.InputError, match="line 1: the prompt already spells"):
        open_chats(path)
    ((ids, reply),) = scored_spans(open_chats(path, special_tokens="parse"))
    assert ids == [257, *b"user\nq", 258, 10, 257, *b"assistant\n"]
    assert reply == [*b"a", 258]


def test_messages_stay_text_under_that_setting(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat("q", RENDERED)}])
    assert open_chats(path, special_tokens="parse").sources[0].tokens.targets == len(RENDERED) + 1


def test_inspect_batch_tells_a_spelled_marker_from_a_real_one(tmp_path, capsys):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat("q", "<|im_end|>")}])
    config = toy_config(path, model={"context": 64}, data={"validation": 0}, train={"steps": 1})
    quillax.Trainer(config, tmp_path / "run").fit()
    assert main(["inspect", "batch", str(tmp_path / "run"), "--data", str(path)]) == 0
    assert 'spelled as ordinary text: "<|im_end|>"\n' in capsys.readouterr().out


def test_a_model_is_prompted_with_the_variables_that_it_was_trained_with(tmp_path, capsys):
    source = (
        "  {% if enable_thinking is false %}quick {% endif %}{{ tone }}"
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )

    def trained(tokenizer, *variables):
        records = [{"messages": chat("q", "a"), "chat_template_kwargs": v} for v in variables]
        return open_chats(write_lines(tmp_path / "a.jsonl", records), tokenizer)

    def prompt(corpus, **variables):
        return BYTES.spelling(chat_ids(corpus.tokenizer, chat("q"), variables=variables))

    quick = {"enable_thinking": False, "tone": "it's %}\n"}
    first = trained(BYTES.used_with(chat_template=source), quick)
    assert prompt(first) == scored_texts(first)[0][0] == "quick it's %}\nq<|im_end|>"
    assert prompt(first, enable_thinking=True, tone="dry ") == "dry q<|im_end|>"

    resumed = trained(first.tokenizer, quick)
    assert resumed.fingerprint == first.fingerprint
    assert resumed.tokenizer.usage == first.tokenizer.usage
    assert "not read" not in capsys.readouterr().err

    mixed = trained(first.tokenizer, {"enable_thinking": True, "tone": "dry "}, {"tone": "dry "})
    assert prompt(mixed) == "quick dry q<|im_end|>"
