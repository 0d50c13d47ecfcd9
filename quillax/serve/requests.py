"""From the body of an OpenAI request to prompts and settings."""

from dataclasses import dataclass
from typing import Any

import msgspec

from quillax.errors import InputError
from quillax.generate.options import Sampling
from quillax.language_model import LanguageModel

# These change nothing that a model writes.
_IGNORED = (
    "model user metadata store service_tier safety_identifier prompt_cache_key parallel_tool_calls"
).split()
# These are not implemented, but clients send the values that turn them off.
_OFF: dict[str, list[Any]] = {
    "logit_bias": [{}],
    "suffix": [""],
    "best_of": [1],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "beams": [],
    "length_penalty": [1],
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Delivery(msgspec.Struct):
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    echo: bool = False


@dataclass(frozen=True)
class Asked:
    is_chat: bool
    prompts: list[list[int]]
    sampling: Sampling
    stream: bool
    include_usage: bool
    echo: bool


def parse(body: bytes, model: LanguageModel, most_choices: int, *, is_chat: bool) -> Asked:
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
        fields = {key: v for key, v in given.items() if v is not None and key not in _IGNORED}
        delivery = msgspec.convert(fields, _Delivery)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The body is not the JSON object that was expected: {error}") from None
    for key, harmless in _OFF.items():
        if key in fields and fields.pop(key) not in harmless:
            raise InputError(f"{key} is not implemented.")
    if (source := fields.pop(key := "messages" if is_chat else "prompt", None)) is None:
        raise InputError(f"{key} is missing.")
    if is_chat:
        _respell_chat(fields)
    sampling = model.sampling(
        {k: v for k, v in fields.items() if k not in _Delivery.__struct_fields__}
    )

    is_several = isinstance(source, list) and source and isinstance(source[0], str | list)
    sources = source if is_several and not is_chat else [source]
    if (choices := len(sources) * sampling.n) > most_choices:
        raise InputError(f"n times the prompts is {choices:,}, and the limit is {most_choices:,}.")
    prompts = [model.chat_ids(each) if is_chat else model.prompt_ids(each) for each in sources]
    with_usage = bool(delivery.stream_options.include_usage)
    return Asked(
        is_chat, prompts, sampling, delivery.stream, with_usage, delivery.echo and not is_chat
    )


def _respell_chat(fields: dict[str, Any]) -> None:
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    wanted, count = fields.pop("logprobs", False), fields.pop("top_logprobs", 0)
    if not isinstance(wanted, bool) or (count and not wanted):
        raise InputError("In a chat, logprobs is true or false, and top_logprobs needs it true.")
    if wanted:
        fields["logprobs"] = count
