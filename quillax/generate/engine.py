"""One engine for all generation: requests take turns in a fixed set of slots."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from quillax import sharding
from quillax.batch import PADDING, Tokens
from quillax.data.tokenizer import Tokenizer
from quillax.errors import InputError
from quillax.generate import programs
from quillax.generate.options import FinishReason, Sampling
from quillax.generate.programs import MAX_BURST, NO_TOKEN, Rows, Vocabulary
from quillax.generate.sampling import Rule
from quillax.model import Cache, Params, Transformer

# Every size that shapes a program is rounded up to one of a few, so that few are compiled.
SLOT_COUNTS = (1, 2, 4, 8, 16, 32)
CHUNK_LENGTHS = (16, 64, 256)
SHORTEST_CACHE = 256
MAX_CACHE_BYTES = 2**32


class Request(NamedTuple):
    prompt: Sequence[int]
    sampling: Sampling
    sample_index: int = 0


class Update(NamedTuple):
    """New tokens for the request with this number. Its last update has a reason."""

    number: int
    token_ids: list[int]
    finish_reason: FinishReason | None


@dataclass
class _Slot:
    number: int
    sampling: Sampling
    key: np.ndarray
    token: int
    position: int
    remaining: int


_IDLE = _Slot(-1, Sampling(temperature=0), np.zeros(2, np.uint32), 0, 0, 0)


class Engine:
    """Holds the compiled programs. Each `run` has its own cache, so runs may interleave."""

    def __init__(self, model: Transformer, tokenizer: Tokenizer) -> None:
        # Rows are too few to split, so only the weights are sharded, wherever they lie.
        self._whole = model.kernels.mesh and sharding.named(model.kernels.mesh)
        self.model = model = model.clone(kernels=replace(model.kernels, mesh=None))
        self.end_of_text = tokenizer.end_of_text
        allowed, is_end = np.zeros((2, model.vocab_size), bool)
        is_end[self.end_of_text] = True
        allowed[: tokenizer.vocab_size] = tokenizer.byte_lengths > 0
        self._vocabulary = Vocabulary(*jax.device_put((allowed | is_end, is_end)))
        self._prefill, self._decode = (
            model.kernels.jit(
                functools.partial(program, model), donate_argnums=1, out_shardings=self._whole
            )
            for program in (programs.prefill, programs.decode)
        )

    def run(
        self, params: Params, requests: Sequence[Request], burst: int = MAX_BURST
    ) -> Iterator[Update]:
        """Serve the requests, reporting every `burst` tokens and whenever one finishes."""
        for request in requests:
            check_prompt(request.prompt, self.model.config.context)
        # A model cannot start from nothing, and every document follows this token.
        requests = [each._replace(prompt=each.prompt or [self.end_of_text]) for each in requests]
        yield from (Update(n, [], "length") for n, r in enumerate(requests) if not self._room(r))
        waiting = [(n, r) for n, r in enumerate(requests) if self._room(r)][::-1]
        if not waiting:
            return
        cache = self._empty_cache([request for _, request in waiting])
        slots = [_IDLE] * len(cache.positions)

        while waiting or any(slot.remaining for slot in slots):
            for row in range(len(slots)):
                if waiting and not slots[row].remaining:
                    number, request = waiting.pop()
                    slots[row] = self._slot(number, request)
                    for chunk in _chunks(request.prompt[:-1]):
                        cache = self._prefill(params, cache, row, chunk)
            cache, made = self._decode(params, cache, _rows(slots), self._vocabulary, burst)
            for slot, tokens in zip(slots, np.asarray(made).T, strict=True):
                if slot.remaining:
                    yield self._advance(slot, tokens[tokens != NO_TOKEN].tolist())

    def _room(self, request: Request) -> int:
        return min(request.sampling.max_tokens, self.model.config.context - len(request.prompt))

    def _slot(self, number: int, request: Request) -> _Slot:
        prompt, sampling, sample_index = request
        key = np.random.SeedSequence(sampling.seed, spawn_key=[sample_index]).generate_state(2)
        return _Slot(number, sampling, key, prompt[-1], len(prompt) - 1, self._room(request))

    def _advance(self, slot: _Slot, tokens: list[int]) -> Update:
        slot.token, slot.position = tokens[-1], slot.position + len(tokens)
        slot.remaining -= len(tokens)
        if slot.token == self.end_of_text and not slot.sampling.ignore_eos:
            slot.remaining = 0
            return Update(slot.number, tokens[:-1], "stop")
        return Update(slot.number, tokens, None if slot.remaining else "length")

    def _empty_cache(self, requests: list[Request]) -> Cache:
        """Decoding pays for the whole cache, so it is only as large as the requests need."""
        config, dtype = self.model.config, self.model.kernels.precision
        longest = max(len(request.prompt) + self._room(request) for request in requests)
        length = min(config.context, max(SHORTEST_CACHE, 1 << (longest - 1).bit_length()))
        row_bytes = 2 * config.layers * config.key_heads * config.head_size * length * 4
        counts = [n for n in SLOT_COUNTS if n == 1 or n * row_bytes <= MAX_CACHE_BYTES]
        empty = Cache.empty(config, _bucket(len(requests), counts), length, dtype)
        return jax.device_put(empty, self._whole or jax.local_devices()[0])


def check_prompt(prompt: Sequence[int], context: int, name: str = "The prompt") -> None:
    if len(prompt) > context:
        raise InputError(
            f"{name} has {len(prompt):,} tokens, but the model's context is {context:,}. "
            "Shorten it."
        )


def _bucket(size: int, buckets: Sequence[int]) -> int:
    return next((bucket for bucket in buckets if bucket >= size), buckets[-1])


def _chunks(ids: Sequence[int]) -> Iterator[Tokens]:
    for start in range(0, len(ids), CHUNK_LENGTHS[-1]):
        piece = ids[start : start + CHUNK_LENGTHS[-1]]
        chunk = np.full((2, 1, _bucket(len(piece), CHUNK_LENGTHS)), PADDING, np.int32)
        chunk[:, 0, : len(piece)] = piece, range(start, start + len(piece))
        yield Tokens(*chunk)


def _rows(slots: list[_Slot]) -> Rows:
    def column(values: Any, dtype: type) -> Any:
        return np.array(list(values), dtype)

    asked = [slot.sampling if slot.remaining else _IDLE.sampling for slot in slots]
    return Rows(
        token=column((slot.token for slot in slots), np.int32),
        position=column((slot.position for slot in slots), np.int32),
        remaining=column((slot.remaining for slot in slots), np.int32),
        stops=column((not each.ignore_eos for each in asked), bool),
        rule=Rule(
            temperature=column((each.temperature for each in asked), np.float32),
            top_k=column((min(each.top_k, 2**30) for each in asked), np.int32),
            top_p=column((each.top_p for each in asked), np.float32),
            min_p=column((each.min_p for each in asked), np.float32),
            key=column((slot.key for slot in slots), np.uint32),
        ),
    )
