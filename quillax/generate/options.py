"""What a caller can ask of generation. This module does not import JAX."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from quillax.settings import Count, Natural, NonNegative, Seed, Settings, setting

FinishReason = Literal["stop", "length"]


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
    seed: Seed | None = setting(None, "Makes the sample repeatable. By default it is fresh.")
    n: Count = setting(1, "Completions for each prompt.")
    ignore_eos: bool = setting(False, "Carry on past the end-of-text token.")


@dataclass(frozen=True)
class Completion:
    """What followed a prompt. The ids leave out the token that stopped it."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
