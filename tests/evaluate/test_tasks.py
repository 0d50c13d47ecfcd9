import numpy as np
import pytest

import quillax
from quillax.evaluate.options import TaskOptions
from quillax.evaluate.task_files import Question, read_questions
from quillax.evaluate.tasks import with_shots
from tests.helpers import random_run, write_lines
from tests.numpy_model import numpy_logits, token_losses


def likelihood(model, prompt, ending):
    ids = list((prompt + ending).encode())[-65:]
    logits, targets = model.reference(ids[:-1])[-len(ending) :], ids[-len(ending) :]
    return -token_losses(logits, targets).sum(), logits.argmax(axis=1).tolist() == targets


def test_packed_and_shared_prompts_score_as_they_do_alone(random_model):
    greedy = random_model.logits([104, 105])[-1].argmax()
    pairs = [("a question", ending) for ending in ("?", " with", " a much longer ending")]
    pairs += [("x" * n, "yz") for n in range(1, 90, 7)] + [
        (" long" * 20, "a"),
        (" long" * 20, "bc"),
    ]
    for pair, result in zip(pairs, random_model.likelihoods(pairs), strict=True):
        expected, is_greedy = likelihood(random_model, *pair)
        assert result == (pytest.approx(expected, abs=1e-3), is_greedy)
    assert random_model.likelihoods([([104, 105], [greedy])])[0].is_greedy


def test_the_token_before_an_ending_is_the_shared_prompts_last(tmp_path):
    model, params = random_run(
        tmp_path / "run", key_shift=True, bigrams=101, matches=True, context=64
    )
    lm = quillax.load(tmp_path / "run", "float32")
    lm.reference = lambda ids: numpy_logits(model, params, ids)
    pairs = [("a question", ending) for ending in (" with", " two", " or three endings")]
    for pair, result in zip(pairs, lm.likelihoods(pairs), strict=True):
        assert result.log_probability == pytest.approx(likelihood(lm, *pair)[0], abs=1e-3)


def test_an_ending_longer_than_the_context_and_an_empty_prompt(random_model):
    ending = "abcdefghij" * 7
    expected = sum(
        likelihood(random_model, "q" + ending[:at], ending[at : at + 32])[0] for at in (0, 32, 64)
    )
    long, bare = random_model.likelihoods([("q", ending), ([], [97])])
    assert long.log_probability == pytest.approx(expected, abs=1e-3)
    assert -bare.log_probability == pytest.approx(
        token_losses(random_model.reference([256]), [97])[0], abs=1e-4
    )


def test_multiple_choice_metrics(random_model, tmp_path):
    rng = np.random.default_rng(0)
    words = [
        [c * rng.integers(1, 6) for c in map(str, rng.permutation([*"abcd"]))] for _ in range(30)
    ]
    items = [{"query": query, "choices": choices, "gold": 1} for query, *choices in words]
    scores = np.array(
        [[likelihood(random_model, q, f" {c}")[0] for c in rest] for q, *rest in words]
    )
    right = scores.argmax(axis=1) == 1
    normalised = (scores / [[len(c) for c in rest] for _, *rest in words]).argmax(axis=1) == 1
    score = random_model.evaluate_task(write_lines(tmp_path / "task.jsonl", items))
    assert right.mean() != normalised.mean()
    assert (score.count, score.accuracy, score.accuracy_norm) == (
        30,
        right.mean(),
        normalised.mean(),
    )
    assert score.stderr == pytest.approx((right.mean() * (1 - right.mean()) / 29) ** 0.5)


def test_last_word_metrics(random_model, tmp_path):
    path = write_lines(
        tmp_path / "task.jsonl", [{"text": t} for t in ("a b cd", "ef g", "no more")]
    )
    score = random_model.evaluate_task(path, limit=2)
    total = likelihood(random_model, "a b", " cd")[0] + likelihood(random_model, "ef", " g")[0]
    assert (score.count, score.accuracy_norm) == (2, None)
    assert score.perplexity == pytest.approx(np.exp(-total / 2), rel=1e-3)


ARC = Question("Question: Why?\nAnswer:", ["x", "y"], 1)
LAYOUTS = [
    (
        {"activity_label": "Tea", "ctx_a": "[header] Boil [title] Pour", "ctx_b": "then he"}
        | {"endings": ["sips. [step] it", "naps"], "label": "0"},
        Question("Tea: Boil. Pour Then he", ["sips. it", "naps"], 0),
    ),
    ({"goal": "Why?", "sol1": "x", "sol2": "y", "label": 1}, ARC),
    (
        {
            "question": "Why?",
            "choices": {"text": ["x", "y"], "label": ["A", "B"]},
            "answerKey": "B",
        },
        ARC,
    ),
    (
        {
            "question": {
                "stem": "Why?",
                "choices": [{"text": t, "label": t.upper()} for t in "xy"],
            },
            "answerKey": "Y",
        },
        ARC,
    ),
    ({"context": "a b", "continuation": "c"}, Question("a b", ["c"])),
]


@pytest.mark.parametrize(("record", "question"), LAYOUTS)
def test_layouts(tmp_path, record, question):
    assert read_questions(write_lines(tmp_path / "task.jsonl", [record])) == [question]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a"}, r"line 2: found the fields \['prompt'\]"),
        ({"goal": "a", "sol1": "x", "sol2": "y", "label": -1}, r"line 2.*answer \(-1\)"),
        ({"goal": "a", "sol1": "x", "sol2": 3, "label": 0}, "line 2.*wrong type"),
        ({"text": "a b"}, "cannot be mixed"),
    ],
)
def test_bad_items_are_refused_by_line(tmp_path, record, message):
    with pytest.raises(quillax.InputError, match=message):
        read_questions(write_lines(tmp_path / "task.jsonl", [LAYOUTS[1][0], record]))


def test_a_question_is_never_its_own_example():
    questions = [Question(f"q{n}", ["no", f"a{n}"], 1) for n in range(3)]
    for number, asked in enumerate(with_shots(questions, questions, TaskOptions(shots=2))):
        *solved, own = asked.prompt.split("\n\n")
        assert (sorted(solved), own) == (
            [f"q{n} a{n}" for n in range(3) if n != number],
            f"q{number}",
        )
    with pytest.raises(quillax.InputError, match="only 2 examples"):
        with_shots(questions, questions, TaskOptions(shots=3))
