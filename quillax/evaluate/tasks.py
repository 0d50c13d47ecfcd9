"""Accuracy on multiple-choice and last-word tasks, by lm-eval's definitions."""

import random
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from quillax.errors import InputError
from quillax.evaluate.options import TaskOptions
from quillax.evaluate.perplexity import perplexity_of
from quillax.evaluate.task_files import Question
from quillax.tokenizers.tokenizer import Tokenizer


class TaskScore(msgspec.Struct, omit_defaults=True):
    """A standard error is None for a single question."""

    count: int
    accuracy: float
    stderr: float | None
    accuracy_norm: float | None = None
    """With each choice's log-probability divided by its length in characters."""
    stderr_norm: float | None = None
    perplexity: float | None = None
    """Of whole last words."""
    perplexity_stderr: float | None = None


def encoded_pair(
    tokenizer: Tokenizer, prompt: str, continuation: str
) -> tuple[list[int], list[int]]:
    """Encode the two as one text, and split the ids, as lm-eval does.

    The prompt's trailing whitespace moves to the continuation.
    Where one token would span the two, as in "wor" and "ld", the continuation is encoded alone.
    """
    text = prompt.rstrip()
    prompt_ids = tokenizer.encode(text)
    joint_ids = tokenizer.encode(prompt + continuation)
    context = [*tokenizer.usage.start_ids, *prompt_ids] or [tokenizer.end_of_text]
    if joint_ids[: len(prompt_ids)] == prompt_ids:
        return context, joint_ids[len(prompt_ids) :]
    return context, tokenizer.encode(prompt[len(text) :] + continuation, continues=True)


def with_shots(
    questions: Sequence[Question], pool: Sequence[Question], options: TaskOptions
) -> list[Question]:
    """Few-shot prompts: each question after its own sample of solved examples."""
    rng = random.Random(options.seed)
    # If the examples come from the task itself, one more is drawn in case it is the question.
    spare = 1 if options.shots and pool is questions else 0
    if options.shots + spare > len(pool):
        raise InputError(
            f"shots is {options.shots:,}, but there are only {len(pool) - spare:,} examples."
        )
    prompted = []
    for question in questions[: options.limit]:
        drawn = [each for each in rng.sample(pool, options.shots + spare) if each != question]
        solved = (
            f"{prompt} {choices[answer]}\n\n" for prompt, choices, answer in drawn[: options.shots]
        )
        prompted.append(question._replace(prompt="".join(solved) + question.prompt))
    return prompted


def score_task(
    questions: Sequence[Question],
    likelihoods: Callable[[list[tuple[str, str]]], Sequence[tuple[float, bool]]],
) -> TaskScore:
    results = likelihoods(
        [(each.prompt, f" {text}") for each in questions for text in each.choices]
    )
    scores, is_greedy = np.array(results).T
    if len(questions[0].choices) == 1:
        mean, error = _mean_and_stderr(-scores)
        perplexity = perplexity_of(mean)
        stderr = None if error is None else perplexity * error  # By the delta method.
        return TaskScore(
            len(questions),
            *_mean_and_stderr(is_greedy),
            perplexity=perplexity,
            perplexity_stderr=stderr,
        )
    plain, normalised = [], []
    edges = np.cumsum([len(question.choices) for question in questions])[:-1]
    for question, own in zip(questions, np.split(scores, edges), strict=True):
        plain.append(own.argmax() == question.answer)
        per_character = own / [len(choice) for choice in question.choices]
        normalised.append(per_character.argmax() == question.answer)
    return TaskScore(
        len(questions), *_mean_and_stderr(np.array(plain)), *_mean_and_stderr(np.array(normalised))
    )


def _mean_and_stderr(values: np.ndarray) -> tuple[float, float | None]:
    """The mean, and its standard error."""
    error = float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else None
    return float(values.mean()), error
