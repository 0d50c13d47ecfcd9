"""What a caller can ask of generation. This module does not import JAX."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from quillax.config.settings import Count, Natural, NonNegative, Seed, Settings, setting
from quillax.errors import InputError

FinishReason = Literal["stop", "length"]

MAX_ALTERNATIVES, MAX_STOPS = 20, 64


@dataclass(frozen=True)
class Sampling(Settings):
    """How to choose each token, and when to stop."""

    max_tokens: Natural = setting(256, "Most new tokens. Fewer are made if the context fills.")
    temperature: NonNegative = setting(1.0, "Divides the logits. 0 is greedy.")
    top_k: Natural = setting(0, "Keep only this many of the likeliest tokens. 0 keeps all.")
    top_p: Annotated[float, Meta(gt=0, le=1)] = setting(
        1.0, "Keep the fewest likeliest tokens whose probabilities sum to this."
    )
    min_p: Annotated[float, Meta(ge=0, le=1)] = setting(
        0.0, "Drop tokens less likely than this share of the likeliest."
    )
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = setting(
        1.0, "Divides the positive logits of tokens seen so far, and multiplies the negative ones."
    )
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = setting(
        0.0, "Comes off a token's logit for each time that it was generated."
    )
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = setting(
        0.0, "Comes off a token's logit if it was generated at all."
    )
    stop: tuple[Annotated[str, Meta(min_length=1, max_length=1024)], ...] = setting(
        (), "End before this text. It may be given several times."
    )
    seed: Seed | None = setting(None, "Makes the sample repeatable. By default it is fresh.")
    n: Count = setting(1, "Completions for each prompt.")
    ignore_eos: bool = setting(False, "Carry on past the model's end tokens.")
    logprobs: Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | None = setting(
        None, "Give each token's log-probability, and this many of the likeliest alternatives."
    )
    beams: Annotated[int, Meta(ge=1, le=256)] | None = setting(
        None, "Search with this many beams, and do not sample."
    )
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = setting(
        1.0, "A beam's score is its log-probability over its length to this power."
    )
    no_speculation: bool = setting(
        False, "Turn off speculative decoding, which changes the speed and not the tokens."
    )

    def validate(self) -> None:
        if len(self.stop) > MAX_STOPS:
            raise InputError(f"stop has {len(self.stop):,} texts, and the limit is {MAX_STOPS}.")
        if self.beams is None:
            if self.length_penalty != Sampling.length_penalty:
                raise InputError("length-penalty is for beam search. Give beams too.")
            return
        if self.n > self.beams:
            raise InputError(f"n ({self.n:,}) cannot exceed beams ({self.beams}).")
        for name in ("temperature", "top_k", "top_p", "min_p", "logprobs"):
            value = getattr(self, name)
            asks_for_greedy = name == "temperature" and value == 0
            if value != getattr(Sampling, name) and not asks_for_greedy:
                raise InputError(f"{name.replace('_', '-')} is for sampling, not for beams.")


class TokenLogprob(msgspec.Struct, frozen=True):
    """The model's own log-probability, before any penalty or temperature."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest ids at this position, with their log-probabilities."""


class Completion(msgspec.Struct, frozen=True, omit_defaults=True):
    """What followed a prompt. The ids leave out the token that stopped it."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None = None
    score: float | None = None
    """In beam search, the log-probability after the length penalty."""
