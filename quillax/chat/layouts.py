"""From a record to a chat, in the layouts that LLaMA-Factory, TRL, axolotl and ms-swift define.

A field that changes what a record means is honoured or refused. The others are reported as unread.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quillax.chat.chat_template import checked_messages, checked_variables
from quillax.common.cells import as_flag, as_nested, as_text, is_blank
from quillax.common.text import described
from quillax.errors import InputError

_MESSAGE_LIST_KEYS = ("messages", "conversations", "conversation")
_PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))
# These make a chat only in a record that has no `text`, since corpora also use such names.
_QUESTIONS = ("instruction", "prompt", "query", "question", "problem", "input")
_ANSWERS = ("output", "response", "completion", "solution", "answer")
_CONTEXT_KEYS = ("input", "context")
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}

# Each says whether a turn is trained on: OpenAI's, ms-swift's two, axolotl's two, and two others.
_TURN_FLAGS = ("weight", "loss", "loss_scale", "train", "training", "label", "loss_mask")
# Tools differ on whether a mask of 1 keeps a turn in the loss or takes it out.
_UNCLEAR_FLAGS = ("mask", "masked")
_PART_MASKS = ("train_detail", "training_detail", "reasoning_training_detail")
# TRL's and LLaMA-Factory's KTO labels, which say whether the last reply is desirable.
_KTO_LABELS = ("label", "kto_tag")

_REFUSED = {
    key: meaning
    for meaning, keys in {
        "a preference between replies": "chosen rejected rejected_response rejected_messages",
        "tools": "tools functions",
        "images, sound or video": "image images audio audios video videos objects",
        "documents for the template": "documents",
        "a multiple-choice question": "choices options",
        "its own token ids or loss mask": (
            "input_ids labels loss_mask completion_mask assistant_masks"
        ),
    }.items()
    for key in keys.split()
}


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    """A reply that is not to be trained on has the weight 0."""
    variables: dict[str, Any]
    """For the template, such as `enable_thinking`."""
    unread: list[str]
    """The record's other fields."""
    is_completion: bool = False
    """Whether it was only a prompt and a completion, as texts. Those may be rendered already."""


def is_chat(record: Any) -> bool:
    """Whether a record is in one of the layouts, even if it will be refused."""
    if not isinstance(record, dict):
        return False
    fields = _with_normalised_keys(record)
    is_preference = {"chosen", "rejected"} <= fields.keys() and "text" not in fields
    return bool(_list_key(fields) or _pair_keys(fields) or is_preference)


def are_chat_columns(names: Sequence[str]) -> bool:
    """Whether these can only be a header. A lone word or a phrase could begin any text."""
    fields = _with_normalised_keys(dict.fromkeys(names))
    are_words = len(names) > 1 and all(name.isidentifier() for name in fields if name)
    return are_words and bool(_pair_keys(fields) or fields.keys() & set(_MESSAGE_LIST_KEYS))


def chat_of(record: Any, *, is_flat: bool = False) -> Chat:
    """The chat in a record. In one that `is_flat`, as a row of CSV is, a list can only be text."""
    if not is_chat(record):
        raise InputError(
            "expected messages, conversations, or instruction and output, but found "
            f"{described(record)}."
        )
    named = _with_normalised_keys(record)
    # Each field is taken out of this as it is read.
    fields = {key: value for key, value in named.items() if not _is_empty(key, value)}
    _refuse_other_tasks(fields)

    turns = _history(fields.pop("history", []))
    if key := _list_key(named):
        turns += _turns(as_nested(fields.pop(key, []), key))
    elif keys := _pair_keys(named):
        turns += _turns_of_pair(named, fields, *keys, is_flat=is_flat)
    if not turns:
        raise InputError("the chat has no messages.")
    if turns[0].get("role") not in ("system", "developer"):  # As elsewhere, a system turn wins.
        turns = _system(fields) + turns

    messages = checked_messages(turns)
    for number, (message, turn) in enumerate(zip(messages, turns, strict=True), 1):
        _normalise_weight(message, turn["content"], number)
    _apply_record_labels(messages, fields)
    _refuse_stray_turns(messages, fields)
    given = as_nested(fields.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    variables = checked_variables(given)
    is_completion = len(messages) == 2 and messages[0]["content"] == named.get("prompt")
    return Chat(messages, variables, list(fields), is_completion and not _list_key(named))


def _with_normalised_keys(record: Mapping[Any, Any]) -> dict[str, Any]:
    """With the names as the layouts spell them. People type a heading as `Instruction `."""
    return {str(key).strip().lower(): value for key, value in record.items()}


def _is_empty(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return is_blank(value)
    # In a table, an empty list is text. As a question's input, it is that text.
    return not value.strip() or (value.strip() in ("[]", "{}") and key not in _CONTEXT_KEYS)


def _list_key(fields: Mapping[str, Any]) -> str | None:
    for key in _MESSAGE_LIST_KEYS:
        if isinstance(fields.get(key), list) or _is_serialised_list(fields.get(key)):
            return key
    return None


def _pair_keys(fields: Mapping[str, Any]) -> tuple[str, str] | None:
    pairs = list(_PAIRS)
    if "text" not in fields:
        pairs += [(question, answer) for question in _QUESTIONS for answer in _ANSWERS]
    present = [pair for pair in pairs if all(key in fields for key in pair)]
    # A table of mixed layouts has every column, and leaves blank those that a row does not use.
    return min(
        present, key=lambda pair: len([key for key in pair if is_blank(fields[key])]), default=None
    )


def _refuse_other_tasks(fields: dict[str, Any]) -> None:
    # Some preference sets repeat the chosen chat as `messages`, for just this use.
    if "messages" in fields and fields["messages"] == fields.get("chosen"):
        del fields["chosen"]
        fields.pop("rejected", None)
    for key in fields:
        if key in _REFUSED:
            raise InputError(
                f"the field {key!r} gives {_REFUSED[key]}, which is not implemented. Remove it to "
                "train on the rest of the record."
            )


def _system(fields: dict[str, Any]) -> list[dict[str, Any]]:
    for key in ("system", "system_prompt", "system_message"):
        if key in fields:
            return [{"role": "system", "content": as_text(fields.pop(key))}]
    return []


def _history(history: Any) -> list[dict[str, Any]]:
    """Earlier exchanges, each a question and its answer. They are trained on too."""
    pairs = as_nested(history, "history")
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise InputError(f"history must be a list of [question, answer]: {history!r:.60}.")
    return [
        {"role": role, "content": as_text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _turns(turns: Any) -> list[dict[str, Any]]:
    """Turns as OpenAI and ShareGPT write them, or as ms-swift's pairs of human and assistant."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f"messages must be a list of objects: {turns!r:.60}.")
    result = []
    for turn in turns:
        if turn.keys() in ({"human", "assistant"}, {"user", "assistant"}):
            result += _history([[turn.get("human", turn.get("user")), turn["assistant"]]])
            continue
        rest = {key: value for key, value in turn.items() if value is not None}
        role = rest.pop("from" if "from" in rest else "role", None)
        content = rest.pop("value" if "value" in rest else "content", None)
        if isinstance(role, str):
            role = role.strip().lower()
            role = _SPEAKERS.get(role, role)
        result.append(rest | {"role": role, "content": as_text(content)})
    return result


def _turns_of_pair(
    named: Mapping[str, Any], fields: dict[str, Any], question: str, answer: str, *, is_flat: bool
) -> list[dict[str, Any]]:
    """A question and its answer, each of which is a text or a list of turns."""
    asked = "" if is_blank(named[question]) else named[question]
    answered = named[answer]
    fields.pop(question, None)
    fields.pop(answer, None)
    if is_flat and _is_serialised_turns(asked):
        asked = as_nested(asked, question)
        answered = as_nested(answered, answer) if _is_serialised_turns(answered) else answered

    if isinstance(asked, list):
        # As in TRL, replies inside the prompt are only context.
        turns = [turn | {"weight": 0} for turn in _turns(asked)]
    else:
        parts = [as_text(asked)] + [as_text(fields.pop(key, "")) for key in _CONTEXT_KEYS]
        for part in parts:
            if not isinstance(part, str):
                raise InputError(f"{question}, input and context must be text: {part!r:.60}.")
        turns = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    if isinstance(answered, list):
        return turns + _turns(answered)
    reply = {"role": "assistant", "content": as_text(answered)}
    if "reasoning_content" in fields:
        reply["reasoning_content"] = fields.pop("reasoning_content")
    if isinstance(answered, str) and not answered.strip():  # A row that was never filled in.
        reply["weight"] = 0
    return [*turns, reply]


def _is_serialised_list(cell: Any) -> bool:
    return isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell) is not None


def _is_serialised_turns(cell: Any) -> bool:
    return _is_serialised_list(cell) and re.search(r"""["'](role|from)["']\s*:""", cell) is not None


def _normalise_weight(message: dict[str, Any], content: Any, number: int) -> None:
    """Replace each tool's way to leave a turn out of the loss by the weight 0."""
    for key in _PART_MASKS:
        if key in message:
            raise InputError(f"Message {number} has {key}, but only whole turns can be masked.")
    for key in _UNCLEAR_FLAGS:
        if key in message:
            raise InputError(
                f"Message {number} has {key}, whose meaning differs between tools. Remove it, and "
                "give the weight 0 to a reply that is not to be trained on."
            )
    for part in content if isinstance(content, list) else []:
        for key in _TURN_FLAGS:
            if not is_blank(part.get(key)) and not as_flag(part[key], f"A part's {key}"):
                raise InputError(
                    f"Message {number} has a part with {key}, but only whole turns can be masked."
                )
    flags = {
        key: as_flag(message.pop(key), f"The {key} of message {number}")
        for key in _TURN_FLAGS
        if key in message
    }
    if message["role"] == "assistant":
        if not all(flags.values()):
            message["weight"] = 0
    elif flags.get("train") or flags.get("training"):
        raise InputError(f"Message {number} asks to be trained on, but only replies can be.")


def _apply_record_labels(messages: list[dict[str, Any]], fields: dict[str, Any]) -> None:
    """A KTO label applies to the last reply alone, and a record's weight to all of them."""
    replies = [message for message in messages if message["role"] == "assistant"]
    left_out = []
    for key in _KTO_LABELS:
        if key in fields:
            left_out += replies[:-1] if as_flag(fields.pop(key), key) else replies
    for key in ("weight", "loss_scale"):
        if key in fields and not as_flag(fields.pop(key), key):
            left_out += replies
    for message in left_out:
        message["weight"] = 0


def _refuse_stray_turns(messages: list[dict[str, Any]], fields: Mapping[str, Any]) -> None:
    """Many data sets repeat the question in another field. Any other question would be lost."""
    said = [message["content"].strip() for message in messages]
    asked = [text for text, m in zip(said, messages, strict=True) if text and m["role"] == "user"]
    for key, value in fields.items():
        if not isinstance(value, str):
            continue
        is_repeated = any(value.strip() in text for text in said) or any(t in value for t in asked)
        is_lost_question = key in _QUESTIONS and not is_repeated
        is_lost_answer = key in _ANSWERS and messages[-1]["role"] != "assistant"
        if is_lost_question or is_lost_answer:
            raise InputError(
                f"the field {key!r} holds text that the chat lacks, and its place is unclear. "
                "Move the text into the chat, or remove the field."
            )
