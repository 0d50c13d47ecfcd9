"""Questions in the layouts of HellaSwag, PIQA, ARC and LAMBADA, worded as lm-eval words them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from quillax.common.files import PathLike, shown
from quillax.common.text import described, read_records
from quillax.errors import InputError


class Question(NamedTuple):
    """A space joins the prompt to a choice. A last-word task, like LAMBADA, has one choice."""

    prompt: str
    choices: list[str]
    answer: int = 0


def _hellaswag(record: Any) -> Question:
    def cleaned(text: str) -> str:
        # Square brackets are WikiHow's markup.
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    prompt = f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}"
    return Question(cleaned(prompt), [*map(cleaned, record["endings"])], record["label"])


def _piqa(record: Any) -> Question:
    choices = [record["sol1"], record["sol2"]]
    return Question(f"Question: {record['goal']}\nAnswer:", choices, record["label"])


def _arc(record: Any) -> Question:
    if isinstance(asked := record["question"], dict):  # As AI2 publishes it.
        labels, choices = ([each[key] for each in asked["choices"]] for key in ("label", "text"))
        asked = asked["stem"]
    else:
        labels, choices = record["choices"]["label"], record["choices"]["text"]
    return Question(f"Question: {asked}\nAnswer:", choices, labels.index(record["answerKey"]))


def _last_word(record: Any) -> Question:
    prompt, _, word = record["text"].rpartition(" ")
    return Question(prompt, [word])


_LAYOUTS: dict[tuple[str, ...], Callable[[Any], Question]] = {
    ("activity_label", "ctx_a", "ctx_b", "endings", "label"): _hellaswag,
    ("goal", "sol1", "sol2", "label"): _piqa,
    ("question", "answerKey"): _arc,
    ("query", "choices", "gold"): lambda each: Question(
        each["query"], each["choices"], each["gold"]
    ),
    ("context", "continuation"): lambda each: Question(each["context"], [each["continuation"]]),
    ("text",): _last_word,
}


def read_questions(path: PathLike) -> list[Question]:
    questions: list[Question] = []
    for place, record in read_records(path):
        fields = record.keys() if isinstance(record, dict) else set()
        layout = next((keys for keys in _LAYOUTS if fields >= set(keys)), None)
        if layout is None:
            known = "; ".join(", ".join(keys) for keys in _LAYOUTS)
            raise InputError(f"{place}: found {described(record)}. A task has one of: {known}.")
        try:
            question = msgspec.convert(tuple(_LAYOUTS[layout](record)), Question, strict=False)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{place}: a field or the answer is missing or has the wrong type ({error})."
            ) from None
        if not 0 <= question.answer < len(question.choices) or not all(question.choices):
            raise InputError(
                f"{place}: a choice is empty, or the answer ({question.answer}) is not one of the "
                f"{len(question.choices)}, counted from 0. Test sets often have no answers."
            )
        if questions and (len(question.choices) == 1) != (len(questions[0].choices) == 1):
            raise InputError(f"{place}: multiple-choice and last-word items cannot be mixed.")
        questions.append(question)
    if not questions:
        raise InputError(f"{shown(path)} is empty. Give one question a line.")
    return questions
