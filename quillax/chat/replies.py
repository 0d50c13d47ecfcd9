"""The loss mask of a chat: each reply is scored after the exact prompt that generation builds.

A template may render a finished conversation differently from the prompt for its last turn:
Mistral's moves the system message, and those of reasoning models drop the reasoning. So the
template's rendering of a reply is used only if it continues the prompt and has the whole reply.
Otherwise the reply is built from the record's own text.
"""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from quillax.batch import common_prefix_length
from quillax.chat.chat_template import REASONING_KEYS, TOKEN_BREAK, Message, Template
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import Tokenizer

# For templates that write one. With today's, a run could not resume tomorrow.
DATE = datetime.date(2025, 1, 1)

# Stands in for a message's text, to show where it is rendered. Private-use characters.
_PLACEHOLDER = "\U0010fffd\U0010fffc"
_TAG = r"[\w:]*(?:think|thought)\w*"
_OPENS_REASONING = re.compile(rf"<({_TAG})>\s*\Z")
_CLOSES_REASONING = re.compile(rf"</{_TAG}>\s*\Z")
_INLINE_REASONING = re.compile(rf"\s*<({_TAG})>(.*?)</\1>(.*)", re.DOTALL)
_TAIL_CHARACTERS = 64


class Example(NamedTuple):
    ids: list[int]
    scored: list[bool]
    """The loss mask."""


class _Reply(NamedTuple):
    """A reply's reasoning and answer, and the tag around the reasoning if that was in its text."""

    reasoning: str
    answer: str
    tag: str | None = None

    @classmethod
    def of(cls, message: Message) -> "_Reply":
        for key in REASONING_KEYS:
            if message.get(key):
                return cls(message[key], message["content"])
        if inline := _INLINE_REASONING.fullmatch(message["content"]):
            return cls(inline[2], inline[3], inline[1])
        return cls("", message["content"])

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning.strip() or self.tag)


def examples(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    max_tokens: int,
    variables: Mapping[str, Any] | None = None,
) -> Iterator[Example]:
    """The conversation with the assistant's turns scored, each through its end-of-turn token.

    That makes one example, unless the template rewrites earlier turns. It ends with the first turn
    whose prompt is over `max_tokens` tokens. `variables` are for the template.
    """
    template = Template(tokenizer, DATE, variables)
    current = Example([], [])
    for number, message in enumerate(messages):
        if message["role"] != "assistant" or not number or message.get("weight") == 0:
            continue
        prompt, reply = _turn_ids(template, messages[:number], message)
        if common_prefix_length(current.ids, prompt) < len(current.ids):
            yield current
            current = Example([], [])
        unscored = [False] * (len(prompt) - len(current.ids))
        current = Example(prompt + reply, current.scored + unscored + [True] * len(reply))
        if len(prompt) > max_tokens:
            break
    if current.ids:
        yield current


def rendered_example(tokenizer: Tokenizer, prompt: str, completion: str) -> Example:
    """From texts that a template has already written, whose markers are read as markers."""
    is_ended = not tokenizer.special_pattern.split(completion)[-1].strip()
    reply = completion.rstrip() if is_ended else completion
    prompt_ids, reply_ids = _encoded_apart(Template(tokenizer), prompt, reply)
    if not is_ended:  # It ends as the prompt's turns do, if they show how.
        ends = [token for token in prompt_ids[1:] if token in tokenizer.stop_ids]
        reply_ids.append(ends[-1] if ends else tokenizer.stop_ids[0])
    return Example(prompt_ids + reply_ids, [False] * len(prompt_ids) + [True] * len(reply_ids))


def _turn_ids(
    template: Template, before: Sequence[Message], message: Message
) -> tuple[list[int], list[int]]:
    """The ids of the prompt for a reply, and those of the reply through its end-of-turn token."""
    name = f"message {len(before) + 1}"
    stand_in = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    prompt, finished, with_placeholder = template.render(
        (before, True),
        ([*before, message], False),
        ([*before, stand_in | {"content": _PLACEHOLDER}], False),
    )
    _check_prompt(template, before, prompt)
    before_answer, found, after_answer = with_placeholder.rpartition(_PLACEHOLDER)
    text = (
        _Turn(template, before, prompt, before_answer, after_answer).text(message, finished)
        if found
        else None
    )
    if text is None:
        raise InputError(f"The chat template does not write the reply of {name} as it is given.")

    tokenizer = template.tokenizer
    closing, end = _closing(tokenizer, after_answer)
    # The marker is encoded with the text, because some take in the whitespace before them.
    text += closing + tokenizer.special_names.get(end, "")
    prompt_ids, reply_ids = _encoded_apart(template, prompt, text)
    if end not in tokenizer.special_names:
        reply_ids.append(end)
    for stop in (*tokenizer.stop_ids, end):
        if stop in tokenizer.special_names and stop in reply_ids[:-1]:
            raise InputError(
                f"The chat template writes {tokenizer.special_names[stop]} inside the reply of "
                f"{name}, and generation would stop there."
            )
    return prompt_ids, reply_ids


def _encoded_apart(template: Template, prompt: str, reply: str) -> tuple[list[int], list[int]]:
    prompt_ids = template.encode(prompt) or [template.tokenizer.end_of_text]
    ids = template.encode(prompt + reply)
    if ids[: len(prompt_ids)] == prompt_ids:
        return prompt_ids, ids[len(prompt_ids) :]
    # A token would span the border, which generation cannot do.
    return prompt_ids, template.encode(reply, continues=True)


def _check_prompt(template: Template, before: Sequence[Message], prompt: str) -> None:
    """Refuse a template that leaves out a system message, or the message that is answered."""
    for number, message in enumerate(before, 1):
        is_needed = message["role"] == "system" or number == len(before)
        if not is_needed or _contains(prompt, template.escaped(message["content"])):
            continue
        # It may only have been reworded, as when a template takes a command out of it.
        changed = [*before[: number - 1], {**message, "content": _PLACEHOLDER}, *before[number:]]
        if _PLACEHOLDER not in template.render((changed, True))[0]:
            raise InputError(
                f"The chat template leaves out message {number}, whose role is {message['role']}. "
                "Move its text into a message that the template writes."
            )


class _Turn(NamedTuple):
    """An assistant's turn, with what the template writes before and after a finished answer."""

    template: Template
    before: Sequence[Message]
    prompt: str
    before_answer: str
    after_answer: str

    def text(self, message: Message, finished: str) -> str | None:
        """What follows the prompt, up to `after_answer`. None if the template garbles it."""
        reply = _Reply.of(message)
        if (text := self._from_template(message, finished, reply)) is not None:
            return text
        if reply.has_reasoning:
            # The template may read the reasoning under another name, or only from a field.
            apart = {**message, "content": reply.answer}
            apart |= dict.fromkeys(REASONING_KEYS, reply.reasoning)
            (again,) = self.template.render(([*self.before, apart], False))
            if (text := self._from_template(apart, again, reply)) is not None:
                return text
        if not _contains(finished, self.template.escaped(reply.answer.rpartition("</think>")[2])):
            return None
        return self._from_record(message, reply)

    def _from_template(self, message: Message, finished: str, reply: _Reply) -> str | None:
        """The template's own text, if it continues the prompt and holds the reply just once."""
        start = len(self.prompt)
        if not finished.startswith(self.prompt):
            # Compare only what follows the last message, in case earlier turns were rewritten.
            *earlier, last = self.before
            marked = [*earlier, {**last, "content": last["content"] + _PLACEHOLDER}]
            texts = self.template.render((marked, True), ([*marked, message], False))
            opening, finished = (text.rpartition(_PLACEHOLDER)[2] for text in texts)
            if not (self.prompt.endswith(opening) and finished.startswith(opening)):
                return None
            start = len(opening)
        if not finished[start:].endswith(self.after_answer):
            return None
        text = finished[start:].removesuffix(self.after_answer)
        if not _contains(text, *self.template.escaped([reply.reasoning, reply.answer])):
            return None
        # A template that does not expect reasoning in the text may put it beside its own.
        whole, quoted = self._trailing_reasoning_tags() + text, reply.reasoning + reply.answer
        for tag in (f"<{reply.tag}>", f"</{reply.tag}>") if reply.tag else ():
            if whole.replace(TOKEN_BREAK, "").count(tag) > 1 + quoted.count(tag):
                return None
            if tag in self.template.source and tag not in whole:  # Its marker was cut as text.
                return None
        return text

    def _trailing_reasoning_tags(self) -> str:
        """The reasoning tags that the prompt opens, or opens and closes."""
        found = re.search(rf"(</?{_TAG}>\s*)*\Z", self.prompt[-_TAIL_CHARACTERS:])
        return found[0] if found else ""

    def _from_record(self, message: Message, reply: _Reply) -> str:
        """The record's own text, made to follow the prompt."""
        escaped, end = self.template.escaped, self._trailing_reasoning_tags()
        opened = _OPENS_REASONING.search(end)
        if not reply.has_reasoning:
            # Some templates close an empty reasoning block before an answer.
            closed = _CLOSES_REASONING.search(self.before_answer[-_TAIL_CHARACTERS:])
            is_open = opened and closed and f"</{opened[1]}>" not in reply.answer
            return (closed[0] if closed and is_open else "") + escaped(reply.answer)
        if _CLOSES_REASONING.search(end):
            if not reply.reasoning.strip():
                return escaped(reply.answer.lstrip())
            raise InputError(
                f"Message {len(self.before) + 1} has reasoning, but the chat template's prompt "
                "turns thinking off. Turn it on in the record's chat_template_kwargs."
            )
        tag = reply.tag or (opened[1] if opened else "think")
        if f"</{tag}>" not in self.template.source and not opened:
            if reply.tag:
                return escaped(message["content"])
            key = next(key for key in REASONING_KEYS if message.get(key))
            raise InputError(
                f"Message {len(self.before) + 1} has {key}, which the chat template does not "
                "write. Put the reasoning in the content, or remove the field."
            )
        reasoning, answer = reply.reasoning, reply.answer
        if not reply.tag:
            reasoning, answer = f"\n{reasoning.strip()}\n", f"\n\n{answer.lstrip()}"
        if opened and end[-1].isspace():
            reasoning = reasoning.lstrip()
        opening = "" if opened and opened[1] == tag else f"<{tag}>"
        return f"{opening}{escaped(reasoning)}</{tag}>{escaped(answer)}"


def _contains(text: str, *parts: str) -> bool:
    """Whether the parts come in the text in this order, ignoring whitespace."""
    rest = "".join(text.split())
    for part in parts:
        if squeezed := "".join(part.split()):
            _, found, rest = rest.partition(squeezed)
            if not found:
                return False
    return True


def _closing(tokenizer: Tokenizer, after_answer: str) -> tuple[str, int]:
    """Any text that the template writes after an answer, and the token that then ends the turn."""
    if marker := tokenizer.special_pattern.search(after_answer):
        return after_answer[: marker.start()], tokenizer.special[marker[0]]
    stop = tokenizer.stop_ids[0]
    return after_answer.partition(tokenizer.spelling([stop]))[0], stop
