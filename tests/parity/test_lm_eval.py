"""lm-eval's own task definitions, on items made here, with its own transformers back end."""

import random

import datasets
import lm_eval.tasks
import pytest
from lm_eval.models.huggingface import HFLM

import quillax
from quillax.harness import QuillaxLM
from tests.helpers import WORDS, fit, write_lines


def items(task):
    rng = random.Random(0)

    def words(most=5):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    def item():
        texts = [f"{first} {words()}" for first in rng.sample(WORDS, 4)]  # No two tie.
        return {
            "hellaswag": {
                "activity_label": words(),
                "ctx_a": f"[a] {words()} [title] b",
                "ctx_b": words(),
            }
            | {"endings": texts, "label": str(rng.randrange(4))},
            "piqa": {
                "goal": words(40),
                "sol1": texts[0],
                "sol2": texts[1],
                "label": rng.randrange(2),
            },
            "arc_easy": {"question": words(), "choices": {"text": texts, "label": [*"ABCD"]}}
            | {"answerKey": rng.choice("ABCD")},
            "lambada_openai": {"text": f"{words()} {words()}"},
        }[task]

    return [item() for _ in range(60)]


@pytest.fixture(scope="module")
def models(tmp_path_factory, text_file, trained_tokenizer):
    folder = tmp_path_factory.mktemp("models")
    fit(folder / "run", text_file, model={"context": 64}, data={"tokenizer": trained_tokenizer})
    out = quillax.export(folder / "run", folder / "hf").path
    return quillax.load(folder / "run", "float32"), HFLM(out, device="cpu", batch_size=8)


@pytest.fixture(scope="module")
def manager():
    return lm_eval.tasks.TaskManager()


def evaluated(model, manager, task, records, monkeypatch):
    data = dict.fromkeys(["train", "validation", "test"], datasets.Dataset.from_list(records))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(data))
    return lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=100)


@pytest.mark.parametrize("task", ["hellaswag", "piqa", "arc_easy", "lambada_openai"])
def test_our_figures_are_lm_evals(models, manager, task, tmp_path, monkeypatch):
    ours = models[0].evaluate_task(write_lines(tmp_path / "task.jsonl", items(task)))
    theirs = evaluated(models[1], manager, task, items(task), monkeypatch)["results"][task]
    assert (ours.accuracy, ours.stderr) == pytest.approx(
        (theirs["acc,none"], theirs["acc_stderr,none"])
    )
    if task == "lambada_openai":
        assert ours.perplexity == pytest.approx(theirs["perplexity,none"], rel=1e-4)
    else:
        assert ours.accuracy_norm == pytest.approx(theirs["acc_norm,none"])


@pytest.mark.parametrize(
    ("task", "records"),
    [
        ("piqa", items("piqa")[:10]),
        ("wikitext", [{"page": " ".join(WORDS * count)} for count in (1, 9)]),
        ("nq_open", [{"question": word, "answer": ["cat"]} for word in WORDS[:3]]),
    ],
)
def test_the_adapter_answers_each_kind_of_request_as_theirs_does(
    models, manager, task, records, monkeypatch
):
    if task == "nq_open":
        config = {
            "task": "made",
            "dataset_path": "none",
            "test_split": "test",
            "doc_to_target": "answer",
        }
        config |= {"output_type": "generate_until", "doc_to_text": "the {{question}}"}
        task = config | {"generation_kwargs": {"until": [" tree", "."], "max_gen_toks": 9}}

    def answers(model):
        (samples,) = evaluated(model, manager, task, records, monkeypatch)["samples"].values()
        return [
            reply[0] if isinstance(reply, tuple) else reply
            for each in samples
            for (reply,) in each["resps"]
        ]

    assert answers(QuillaxLM(models[0])) == pytest.approx(answers(models[1]), abs=1e-2)
