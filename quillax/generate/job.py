"""One request's completion, in progress. Any cache of it can be rebuilt from its tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from quillax.config import ModelConfig
from quillax.errors import InputError
from quillax.generate.drafts import PromptLookup
from quillax.generate.options import Completion, FinishReason, Sampling, TokenLogprob
from quillax.generate.programs import Scored
from quillax.generate.text_stream import TextStream, drops_first_space
from quillax.tokenizers.tokenizer import Tokenizer


class Update(NamedTuple):
    """What is new. A job's last update has a reason."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None


class Job:
    def __init__(
        self,
        tokenizer: Tokenizer,
        model: ModelConfig,
        prompt: Sequence[int],
        sampling: Sampling,
        sample_index: int = 0,
        listener: Callable[[Update], None] | None = None,
        *,
        scores_prompt: bool = False,
    ) -> None:
        check_prompt(prompt, model)
        self.tokenizer, self.sampling, self.listener = tokenizer, sampling, listener
        self.model, self.prompt, start = model, prompt, tokenizer.end_of_text
        # A model cannot start from nothing, and every document follows this token.
        self.ids = [start, *prompt, start] if model.has_source else list(prompt) or [start]
        self.prompt_length = len(self.ids)
        self.source_length = self.prompt_length - 1 if model.has_source else 0
        self.end = min(self.source_length + most_tokens(model), len(self.ids) + sampling.max_tokens)
        self.key = np.random.SeedSequence(sampling.seed, spawn_key=[sample_index]).generate_state(2)
        self.lookup = None if sampling.no_speculation or model.has_source else PromptLookup()
        self.prompt_logprobs: list[TokenLogprob] | None = [] if scores_prompt else None
        self.finish_reason: FinishReason | None = None
        self.is_cancelled = False
        self._stream = TextStream(sampling.stop, drops_first_space(prompt, tokenizer, model))
        self._text, self._shown = list[str](), 0
        self._logprobs: list[TokenLogprob] | None = None if sampling.logprobs is None else []

    @property
    def is_over(self) -> bool:
        return self.is_cancelled or self.finish_reason is not None

    @property
    def remaining(self) -> int:
        return self.end - len(self.ids)

    @property
    def penalty_window_start(self) -> int:
        """Where the tokens begin that penalties and prompt lookup look at."""
        return max(self.source_length, len(self.ids) - self.model.context)

    def take(self, made: Scored | None) -> None:
        """Add new tokens, up to any that ends the completion, and tell the listener."""
        reason: FinishReason | None = None
        for token in made.ids[: self.remaining].tolist() if made else []:
            self.ids.append(token)
            is_end = token in self.tokenizer.stop_ids and not self.sampling.ignore_eos
            if not is_end:
                self._stream.add(self.tokenizer.decode_bytes([token]))
            if is_end or self._stream.is_stopped:
                reason = "stop"
                break
        if made and self._logprobs is not None:
            self._logprobs += self.listed(made)
        reason = reason or (None if self.remaining else "length")

        text, shown = self._stream.release(is_last=reason is not None)
        new, self._shown = slice(self._shown, shown), shown
        self._text.append(text)
        self.finish_reason = reason
        if self.listener and (text or reason or shown > new.start):
            ids = self.ids[self.prompt_length + new.start : self.prompt_length + shown]
            self.listener(Update(text, ids, self._logprobs and self._logprobs[new], reason))

    def listed(self, scored: Scored) -> list[TokenLogprob]:
        count = self.sampling.logprobs or 0
        return [
            TokenLogprob(token, logprob, list(zip(ids[:count], tops[:count], strict=True)))
            for token, logprob, ids, tops in zip(*(each.tolist() for each in scored), strict=True)
        ]

    def completion(self) -> Completion:
        assert self.finish_reason
        ids = self.ids[self.prompt_length :][: self._shown]
        logprobs = self._logprobs and self._logprobs[: self._shown]
        return Completion("".join(self._text), ids, self.finish_reason, logprobs)


def most_tokens(model: ModelConfig) -> int:
    """The longest that a prompt and its completion can be together. Positions are 32 bits."""
    return 2**31 - 2**10 if model.rolls else model.context


def check_prompt(prompt: Sequence[int], model: ModelConfig, name: str = "The prompt") -> None:
    length = len(prompt) + 1 if model.has_source else len(prompt)
    if length > most_tokens(model):
        start = " and a start token" if model.has_source else ""
        raise InputError(
            f"{name} has {len(prompt):,} tokens{start}, but the "
            f"model's context is {model.context:,}. Shorten it."
        )
