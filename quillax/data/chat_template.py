"""From messages to token ids, through a model's own template."""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

from quillax.data.sandbox import rendered
from quillax.data.tokenizer import RESERVED, Tokenizer, to_utf8
from quillax.errors import InputError

Message = Mapping[str, Any]

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

# Half of a surrogate pair, which no cleaned text holds. The text is cut here before encoding.
_CUT = "\udfff"

_TEMPLATE = (
    "{{ START }}{% for message in messages %}"
    "{{ OPEN + message['role'] + '\\n' + message['content'] + CLOSE + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ OPEN + 'assistant\\n' }}{% endif %}"
)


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


def checked(messages: Any) -> list[dict[str, Any]]:
    """Messages in OpenAI's layout, each with a known role and with its content as one text."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('messages must be a list of {"role": ..., "content": ...}, and not empty.')
    result = []
    for number, message in enumerate(messages, 1):
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or role not in ROLES:
            raise InputError(
                f"Message {number} has the role {role!r:.40}. Use system, user or assistant."
            )
        if message.get("tool_calls") or message.get("function_call"):
            raise InputError(f"Message {number} has tool_calls, which are not implemented.")
        content = message.get("content")
        parts = content if isinstance(content, list) else [{"text": content}]
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"The content of message {number} must be text: {content!r:.60}.")
        result.append({**message, "role": ROLES[role], "content": "".join(map(str, texts))})
    return result


def chat_ids(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    reply: bool = True,
    date: datetime.date | None = None,
) -> list[int]:
    """A conversation's ids. With `reply`, they end where the assistant's next turn begins.

    Only the template can make a special token: in a message, the spelling of one is cut in two.
    Some templates write the `date`, which is by default today's.
    """
    if not tokenizer.usage.chat_template:
        raise InputError(
            "This model has no chat template. Use an instruction-tuned model, or train one on "
            "chats with `quillax finetune`."
        )
    starts = re.compile(f"(?={tokenizer.spellings.pattern})(.)", re.DOTALL)
    safe = [
        {
            "role": each["role"],
            "content": starts.sub(rf"\2{_CUT}", to_utf8(each["content"]).decode()),
        }
        for each in messages
    ]
    moment = date or datetime.datetime.now()
    names = tokenizer.usage.names | {
        "messages": safe,
        "add_generation_prompt": reply,
        "strftime_now": lambda layout: moment.strftime(layout),
    }
    given = sum(256 + 4 * len(message["content"]) for message in safe)
    pieces = "".join(rendered(tokenizer.usage.chat_template, names, given)).split(_CUT)
    return [
        token
        for number, piece in enumerate(pieces)
        for token in tokenizer.encode_marked(piece, continues=number > 0)
    ]
