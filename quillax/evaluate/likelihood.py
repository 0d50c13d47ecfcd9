"""Log-likelihoods of continuations given their prompts, as lm-eval's tasks need."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from quillax.batch import Tokens
from quillax.data.batching.packing import tightly_packed
from quillax.model import Params, Transformer
from quillax.model.cache import has_fixed_state

SHORTEST_ROW = 384
TOKENS_PER_BATCH = 1152
TARGETS_PER_BATCH = 64

type Ids = Sequence[int]
type Pair = tuple[Ids, Ids]
"""A prompt and a continuation."""


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool


class _SharedPrefix(NamedTuple):
    """A prompt that is computed once, and its continuations, each with its pair's index."""

    prefix: Ids
    continuations: list[tuple[int, Ids]]

    @property
    def size(self) -> int:
        """Its input tokens. A continuation's last token is only ever a target."""
        return len(self.prefix) + sum(len(ids) - 1 for _, ids in self.continuations)


class _Target(NamedTuple):
    """A token to score, and where in the batch the hidden state that predicts it is."""

    pair: int
    token: int
    row: int
    column: int


class LikelihoodScorer:
    """Pairs are packed without padding, and the head runs only where there is a target."""

    def __init__(self, model: Transformer) -> None:
        self.context = model.config.context
        # A state of fixed size can be continued only once, so such a model shares no prefix.
        self._max_group_tokens = 0 if has_fixed_state(model.config) else 2 * self.context
        self._hidden_states = model.kernels.jit(functools.partial(_hidden_states, model))
        self._score_targets = model.kernels.jit(functools.partial(_score_targets, model))

    def __call__(
        self, params: Params, pairs: Sequence[Pair], report: Callable[[int], None] = lambda _: None
    ) -> list[Likelihood]:
        """A prompt that does not fit the context loses its first tokens, as in lm-eval."""
        totals, is_greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
        targets = self._targets(params, pairs, report)
        for batch in itertools.batched(targets, TARGETS_PER_BATCH, strict=False):
            indices, tokens, hidden = map(np.array, zip(*batch, strict=True))
            padding = TARGETS_PER_BATCH - len(batch)
            log_probabilities, is_argmax = self._score_targets(
                params, np.pad(hidden, ((0, padding), (0, 0))), np.pad(tokens, (0, padding))
            )
            np.add.at(totals, indices, np.asarray(log_probabilities)[: len(batch)])
            np.logical_and.at(is_greedy, indices, np.asarray(is_argmax)[: len(batch)])
        return list(map(Likelihood, totals.tolist(), is_greedy.tolist(), strict=True))

    def _targets(
        self, params: Params, pairs: Sequence[Pair], report: Callable[[int], None]
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each target: its pair's index, its id, and the hidden state that predicts it."""
        longest_first = sorted(self._shared_prefixes(pairs), key=lambda group: -group.size)
        done = 0
        for length, bucket in itertools.groupby(longest_first, _row_length):
            groups = list(bucket)
            layout = tightly_packed([group.size for group in groups], length)
            rows = [[groups[index] for index in row] for row in layout]
            batch_size = max(1, TOKENS_PER_BATCH // length)
            for batch in itertools.batched(rows, batch_size, strict=False):
                tokens, targets = _packed_batch(batch, batch_size, length)
                hidden = np.asarray(self._hidden_states(params, tokens))
                for target in targets:
                    yield target.pair, target.token, hidden[target.row, target.column]
                done += len({target.pair for target in targets})
                report(min(done, len(pairs)))

    def _shared_prefixes(self, pairs: Sequence[Pair]) -> Iterator[_SharedPrefix]:
        """Groups consecutive pairs that have the same prompt."""
        group = None
        for index, prompt, continuation in self._within_context(pairs):
            room = self.context + 1 - len(continuation)
            prefix = list(prompt[-room:])
            if group and (group.prefix != prefix or group.size > self._max_group_tokens):
                yield group
                group = None
            group = group or _SharedPrefix(prefix, [])
            group.continuations.append((index, continuation))
        if group:
            yield group

    def _within_context(self, pairs: Sequence[Pair]) -> Iterator[tuple[int, Ids, Ids]]:
        """A continuation that is longer than the context is scored half a context at a time."""
        for index, (prompt, continuation) in enumerate(pairs):
            fits = len(continuation) <= self.context
            stride = self.context if fits else max(1, self.context // 2)
            for start in range(0, len(continuation), stride):
                yield index, [*prompt, *continuation[:start]], continuation[start : start + stride]


def _row_length(group: _SharedPrefix) -> int:
    """Long rows round up to a power of two, so that few shapes are compiled."""
    return SHORTEST_ROW if group.size <= SHORTEST_ROW else 2 ** math.ceil(math.log2(group.size))


def _packed_batch(
    rows: Sequence[list[_SharedPrefix]], batch_size: int, length: int
) -> tuple[Tokens, list[_Target]]:
    """Each continuation is a segment of its own, which also attends to its prefix's segment."""
    fields = np.zeros((4, batch_size, length), np.int32)
    targets: list[_Target] = []
    segment_ids = itertools.count(1)
    for row, groups in enumerate(rows):
        # Each token's id, position, segment and prefix's segment: the fields of `Tokens`.
        entries: list[tuple[int, int, int, int]] = []
        for prefix, continuations in groups:
            shared = next(segment_ids)
            entries += [(token, position, shared, shared) for position, token in enumerate(prefix)]
            prefix_end = len(entries) - 1
            for index, continuation in continuations:
                segment, start = next(segment_ids), len(entries)
                for position, token in enumerate(continuation[:-1], len(prefix)):
                    entries.append((token, position, segment, shared))
                columns = [prefix_end, *range(start, len(entries))]
                for token, column in zip(continuation, columns, strict=True):
                    targets.append(_Target(index, token, row, column))
        fields[:, row, : len(entries)] = np.array(entries).T
    return Tokens(*fields), targets


def _hidden_states(model: Transformer, params: Params, tokens: Tokens) -> Array:
    return model.forward(params, tokens)[0]


def _score_targets(
    model: Transformer, params: Params, hidden: Array, targets: Array
) -> tuple[Array, Array]:
    """Each target's log-probability, and whether it is the likeliest token."""
    logits = model.logits(params, hidden)
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], axis=1)[:, 0]
    return picked, logits.argmax(axis=1) == targets
