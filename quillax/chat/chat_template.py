"""From messages to token ids, through a model's own template."""

import datetime
import functools
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from quillax.chat.sandbox import rendered
from quillax.common.cells import is_blank
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import RESERVED, Tokenizer, to_utf8

Message = Mapping[str, Any]

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# Templates and data sets have three names for the assistant's reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_NOT_IMPLEMENTED = (
    "tool_calls function_call function_calls tool_responses tools functions "
    "image images audio audios video videos"
).split()
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_MAX_NESTING = 32
_SET_BY_US = {"messages", "add_generation_prompt", "continue_final_message", "tools", "documents"}

# Goes inside any special token that a message spells out. Rendered text is split here before it is
# encoded, so that token stays text. It is a lone surrogate, which no cleaned text holds.
TOKEN_BREAK = "\udfff"

_TEMPLATE = (
    "{{ START }}{% for message in messages %}"
    "{{ OPEN + message['role'] + '\\n' + message['content'] + CLOSE + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ OPEN + 'assistant\\n' }}{% endif %}"
)
# Jinja drops the line break after a block, so such a line adds nothing to a prompt.
_DEFAULT_LINE = string.Template(
    "{# Default #}{% if $key is not defined %}{% set $key = $value %}{% endif %}\n"
)
_DEFAULT_LINE_PATTERN = re.compile(r"(?m)^(\{# Default #\}\{% if (\w+) is not defined %\}.*\n)")


def with_template(tokenizer: Tokenizer, *, trains_embeddings: bool = True) -> Tokenizer:
    """The tokenizer, given a chat template if it has none.

    That is ChatML if the vocabulary has its markers and they can be trained. A model whose
    embeddings are frozen may never learn to say one, so its turns end with its end token.
    """
    if tokenizer.usage.chat_template:
        return tokenizer
    names = tokenizer.special_names
    _, opening, closing = RESERVED
    if not (trains_embeddings and {opening, closing} <= tokenizer.special.keys()):
        opening, closing = "### ", names.get(tokenizer.stop_ids[0], names[tokenizer.end_of_text])
    start = "".join(names.get(token, "") for token in tokenizer.usage.start_ids)
    parts = {"START": start, "OPEN": opening, "CLOSE": closing}
    template = re.sub("|".join(parts), lambda part: repr(parts[part[0]]), _TEMPLATE)
    return tokenizer.used_with(chat_template=template).also_stopping_at(tokenizer.special[closing])


def with_defaults(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer, with a template that assumes these variables where it is given none.

    They are written into the template, so that an export has them too.
    """
    template = Template(tokenizer)
    lines = {key: line for line, key in _DEFAULT_LINE_PATTERN.findall(template.source)}
    for key, value in template.escaped(variables).items():
        if key.isidentifier() and key in template.source:
            lines[key] = _DEFAULT_LINE.substitute(key=key, value=repr(value))
    source = "".join(lines.values()) + _DEFAULT_LINE_PATTERN.sub("", template.source)
    return tokenizer.used_with(chat_template=source)


def has_default(tokenizer: Tokenizer, variable: str) -> bool:
    """Whether `with_defaults` has given the variable a value."""
    return any(
        key == variable for _, key in _DEFAULT_LINE_PATTERN.findall(Template(tokenizer).source)
    )


def checked_variables(given: Any) -> dict[str, Any]:
    """A request's or a record's `chat_template_kwargs`, without those that are blank."""
    if not isinstance(given, Mapping):
        raise InputError(f"chat_template_kwargs must be an object: {given!r:.60}.")
    variables = {key: value for key, value in given.items() if not is_blank(value)}
    if reserved := _SET_BY_US & variables.keys():
        raise InputError(f"chat_template_kwargs cannot set {min(reserved)}.")
    return variables


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    """Messages in OpenAI's layout, each with a known role and with its content as one text."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('messages must be a list of {"role": ..., "content": ...}, and not empty.')
    return [_checked_message(message, number) for number, message in enumerate(messages, 1)]


def _checked_message(message: Any, number: int) -> dict[str, Any]:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(
            f"Message {number} has the role {role!r:.40}. Use system, user or assistant."
        )
    # Clients and tables pad messages with empty fields, and templates test whether one is there.
    fields = {key: value for key, value in message.items() if not is_blank(value)}
    for key in _NOT_IMPLEMENTED:
        if key in fields:
            raise InputError(f"Message {number} has {key}, which is not implemented.")
    for key in REASONING_KEYS:
        if key in fields:
            fields[key] = _text(fields[key], f"The {key} of message {number}")
    content = _text(message.get("content"), f"The content of message {number}")
    return fields | {"role": ROLES[role], "content": content}


def _text(content: Any, name: str) -> str:
    """A text, or a list of parts that are all text."""
    texts = []
    for part in content if isinstance(content, list) else [{"text": content}]:
        is_text = isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS
        if not is_text or not isinstance(part.get("text"), str):
            raise InputError(f"{name} must be text: {content!r:.60}.")
        texts.append(part["text"])
    return "".join(texts)


def chat_ids(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool = True,
    date: datetime.date | None = None,
    variables: Mapping[str, Any] | None = None,
) -> list[int]:
    """A conversation's ids. The generation prompt opens the assistant's next turn."""
    template = Template(tokenizer, date, checked_variables({} if variables is None else variables))
    (text,) = template.render((messages, add_generation_prompt))
    return template.encode(text)


class Template:
    """A model's template. Only it can make a special token: in a message, one stays plain text.

    Some templates write the `date`, which is by default today's, or read other `variables`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        date: datetime.date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        if not tokenizer.usage.chat_template:
            raise InputError(
                "This model has no chat template. Use an instruction-tuned model, or train one on "
                "chats with `quillax finetune`."
            )
        self.tokenizer, self.source = tokenizer, tokenizer.usage.chat_template
        self._now = datetime.datetime.now()
        if date:
            self._now = datetime.datetime.combine(date, datetime.time())
        self._spelling_starts = _spelling_starts(tokenizer.special_pattern)
        self.variables = {"tools": None, "documents": None, **tokenizer.usage.names}
        self.variables |= self.escaped(variables or {})

    def render(self, *chats: tuple[Sequence[Message], bool]) -> list[str]:
        """The text of each list of messages, given whether to add the generation prompt."""
        variables = [
            self.variables
            | {"messages": self.escaped(messages), "add_generation_prompt": add_generation_prompt}
            for messages, add_generation_prompt in chats
        ]
        return rendered(self.source, variables, self._now)

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """The ids of rendered text."""
        return [
            token
            for number, piece in enumerate(text.split(TOKEN_BREAK))
            for token in self.tokenizer.encode_with_special(
                piece, continues=continues or number > 0
            )
        ]

    def escaped(self, value: Any, depth: int = 0) -> Any:
        """A value as JSON holds it, with a `TOKEN_BREAK` inside each special token."""
        if depth > _MAX_NESTING:
            raise InputError(f"A message is nested more than {_MAX_NESTING} levels deep.")
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, Mapping):
            return {self.escaped(str(k)): self.escaped(v, depth + 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(each, depth + 1) for each in value]
        text = to_utf8(str(value)).decode()
        if not self.tokenizer.special_pattern.search(text):
            return text
        return self._spelling_starts.sub(rf"\2{TOKEN_BREAK}", text)


@functools.lru_cache(8)
def _spelling_starts(spellings: re.Pattern[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, as group 2, even where two overlap."""
    return re.compile(f"(?={spellings.pattern})(.)", re.DOTALL)
