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

# Positions are int32, with room for a step to compute a few past the end.
_MAX_POSITION = 2**31 - 2**10


class Update(NamedTuple):
    """The output since the previous update. Only a job's last update has a `finish_reason`."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None


class Job:
    """One sequence to generate. `ids` holds its prompt, and then its new tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: ModelConfig,
        prompt: Sequence[int],
        sampling: Sampling,
        sample_index: int = 0,
        listener: Callable[[Update], None] | None = None,
        *,
        scores_prompt: bool = False,
    ) -> None:
        check_prompt(prompt, config)
        self.tokenizer = tokenizer
        self.config = config
        self.prompt = prompt
        self.sampling = sampling
        self.listener = listener
        start = tokenizer.end_of_text
        if config.has_source:  # The prompt is the source, and the last token starts the target.
            self.ids = [start, *prompt, start]
        elif len(prompt):
            self.ids = list(prompt)
        else:  # A model cannot start from nothing, and every document follows this token.
            self.ids = [start]
        self.prompt_length = len(self.ids)
        self.source_length = self.prompt_length - 1 if config.has_source else 0
        self.max_length = min(
            self.source_length + max_sequence_length(config), len(self.ids) + sampling.max_tokens
        )
        # The random key, as two uint32s. Each of a prompt's samples has its own.
        self.key = np.random.SeedSequence(sampling.seed, spawn_key=[sample_index]).generate_state(2)
        self.prompt_lookup = (
            None if sampling.no_speculation or config.has_source else PromptLookup()
        )
        self.prompt_logprobs: list[TokenLogprob] | None = [] if scores_prompt else None
        self.finish_reason: FinishReason | None = None
        self.is_cancelled = False
        self._stream = TextStream(sampling.stop, drops_first_space(prompt, tokenizer, config))
        self._text: list[str] = []
        self._released = 0  # How many new tokens the text released so far covers.
        self._logprobs: list[TokenLogprob] | None = None if sampling.logprobs is None else []

    @property
    def is_over(self) -> bool:
        return self.is_cancelled or self.finish_reason is not None

    @property
    def awaits_prompt_logprobs(self) -> bool:
        """Whether they were asked for, and none has been computed yet."""
        return self.prompt_logprobs is not None and not self.prompt_logprobs

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.ids)

    @property
    def penalty_window_start(self) -> int:
        """Where the tokens begin that penalties and prompt lookup look at."""
        return max(self.source_length, len(self.ids) - self.config.context)

    def extend(self, ids: list[int], scored: Scored | None = None) -> None:
        """Add new tokens, up to any that ends the completion, and tell the listener."""
        reason: FinishReason | None = None
        for token in ids[: self.remaining]:
            self.ids.append(token)
            is_end = token in self.tokenizer.stop_ids and not self.sampling.ignore_eos
            if not is_end:
                self._stream.add(self.tokenizer.decode_bytes([token]))
            if is_end or self._stream.is_stopped:
                reason = "stop"
                break
        if scored and self._logprobs is not None:
            self._logprobs += self.token_logprobs(scored)
        if reason is None and not self.remaining:
            reason = "length"

        text, released = self._stream.release(is_last=reason is not None)
        newly_released = slice(self._released, released)
        self._released = released
        self._text.append(text)
        self.finish_reason = reason
        if self.listener and (text or reason or released > newly_released.start):
            new_ids = self.ids[
                self.prompt_length + newly_released.start : self.prompt_length + released
            ]
            logprobs = None if self._logprobs is None else self._logprobs[newly_released]
            self.listener(Update(text, new_ids, logprobs, reason))

    def finish_without_tokens(self) -> None:
        """End a job that has no room to generate, such as one that only scores its prompt."""
        self.extend([])

    def token_logprobs(self, scored: Scored) -> list[TokenLogprob]:
        count = self.sampling.logprobs or 0
        return [
            TokenLogprob(token, logprob, list(zip(ids[:count], values[:count], strict=True)))
            for token, logprob, ids, values in zip(*(each.tolist() for each in scored), strict=True)
        ]

    def completion(self) -> Completion:
        assert self.finish_reason
        ids = self.ids[self.prompt_length :][: self._released]
        logprobs = None if self._logprobs is None else self._logprobs[: self._released]
        return Completion("".join(self._text), ids, self.finish_reason, logprobs)


def max_sequence_length(config: ModelConfig) -> int:
    """The longest that a prompt and its completion can be together."""
    return _MAX_POSITION if config.has_ring_buffer else config.context


def check_prompt(prompt: Sequence[int], config: ModelConfig, name: str = "The prompt") -> None:
    length = len(prompt) + 1 if config.has_source else len(prompt)
    if length > max_sequence_length(config):
        start = " and a start token" if config.has_source else ""
        raise InputError(
            f"{name} has {len(prompt):,} tokens{start}, but the "
            f"model's context is {config.context:,}. Shorten it."
        )
