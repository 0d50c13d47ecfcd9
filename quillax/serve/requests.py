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
_UNSUPPORTED: dict[str, list[Any]] = {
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
class CompletionRequest:
    is_chat: bool
    prompts: list[list[int]]
    sampling: Sampling
    stream: bool
    include_usage: bool
    echo: bool


def parse(
    body: bytes, model: LanguageModel, most_choices: int, *, is_chat: bool
) -> CompletionRequest:
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
        fields = {key: v for key, v in given.items() if v is not None and key not in _IGNORED}
        delivery = msgspec.convert(fields, _Delivery)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The body is not the JSON object that was expected: {error}") from None
    for key, off_values in _UNSUPPORTED.items():
        if key in fields and fields.pop(key) not in off_values:
            raise InputError(f"{key} is not implemented.")
    source_key = "messages" if is_chat else "prompt"
    source = fields.pop(source_key, None)
    if source is None:
        raise InputError(f"{source_key} is missing.")
    template_kwargs = None
    if is_chat:
        template_kwargs = fields.pop("chat_template_kwargs", None)
        _rename_chat_fields(fields)
    sampling = model.sampling(
        {key: value for key, value in fields.items() if key not in _Delivery.__struct_fields__}
    )

    is_several = isinstance(source, list) and source and isinstance(source[0], str | list)
    sources = source if is_several and not is_chat else [source]
    if (choices := len(sources) * sampling.n) > most_choices:
        raise InputError(f"n times the prompts is {choices:,}, and the limit is {most_choices:,}.")
    if is_chat:
        prompts = [model.chat_ids(source, chat_template_kwargs=template_kwargs)]
    else:
        prompts = [model.prompt_ids(each) for each in sources]
    return CompletionRequest(
        is_chat=is_chat,
        prompts=prompts,
        sampling=sampling,
        stream=delivery.stream,
        include_usage=bool(delivery.stream_options.include_usage),
        echo=delivery.echo and not is_chat,
    )


def _rename_chat_fields(fields: dict[str, Any]) -> None:
    """Give the chat API's fields the names and meanings that the completions API has."""
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    wanted, count = fields.pop("logprobs", False), fields.pop("top_logprobs", 0)
    if not isinstance(wanted, bool) or (count and not wanted):
        raise InputError("In a chat, logprobs is true or false, and top_logprobs needs it true.")
    if wanted:
        fields["logprobs"] = count
