"""How likely given endings are after given beginnings."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from quillax.batch import Tokens
from quillax.data.packing import tightly_packed
from quillax.model import Params, Transformer
from quillax.model.cache import has_fixed_state

SHORTEST_ROW, TOKENS_AT_ONCE, TARGETS_AT_ONCE = 384, 1152, 64

Pair = tuple[Sequence[int], Sequence[int]]


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool


class _Tree(NamedTuple):
    """A beginning that is read once, and the numbered endings that follow it."""

    trunk: Sequence[int]
    endings: list[tuple[int, Sequence[int]]]

    @property
    def size(self) -> int:
        """An ending's last token is only ever a target."""
        return len(self.trunk) + sum(len(ending) - 1 for _, ending in self.endings)


class Likelihoods:
    """Pairs are packed without padding, and the head runs only where there is a target."""

    def __init__(self, model: Transformer) -> None:
        self.context = model.config.context
        # A state of fixed size can be continued by only one ending.
        self._largest_shared_tree = 0 if has_fixed_state(model.config) else 2 * self.context
        self._hidden = model.kernels.jit(functools.partial(_hidden, model))
        self._judged = model.kernels.jit(functools.partial(_judged, model))

    def __call__(
        self, params: Params, pairs: Sequence[Pair], report: Callable[[int], None] = lambda _: None
    ) -> list[Likelihood]:
        """A beginning that does not fit the context loses its first tokens, as in lm-eval."""
        totals, misses = np.zeros((2, len(pairs)))
        targets = self._targets(params, pairs, report)
        while group := list(itertools.islice(targets, TARGETS_AT_ONCE)):
            numbers, ids, hidden = map(np.array, zip(*group, strict=True))
            spare = TARGETS_AT_ONCE - len(group)
            results = self._judged(
                params, np.pad(hidden, ((0, spare), (0, 0))), np.pad(ids, (0, spare))
            )
            for sums, values in zip((totals, misses), results, strict=True):
                np.add.at(sums, numbers, np.asarray(values)[: len(group)])
        return [
            Likelihood(*each) for each in zip(totals.tolist(), (misses == 0).tolist(), strict=True)
        ]

    def _targets(
        self, params: Params, pairs: Sequence[Pair], report: Callable[[int], None]
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each target's pair, its id, and the hidden state that predicts it."""
        trees = sorted(self._trees(pairs), key=lambda tree: -tree.size)
        done = 0
        for length, same in itertools.groupby(trees, key=lambda tree: _row_length(tree.size)):
            own, count = list(same), max(1, TOKENS_AT_ONCE // length)
            rows = [
                [own[n] for n in row] for row in tightly_packed([tree.size for tree in own], length)
            ]
            for start in range(0, len(rows), count):
                tokens, places = _laid_out(rows[start : start + count], count, length)
                hidden = np.asarray(self._hidden(params, tokens))
                yield from ((number, id, hidden[row, at]) for number, id, row, at in places)
                report(done := min(len(pairs), done + len({number for number, *_ in places})))

    def _trees(self, pairs: Sequence[Pair]) -> Iterator[_Tree]:
        tree = None
        for number, beginning, ending in self._fitting(pairs):
            trunk = list(beginning[len(ending) - 1 - self.context :])
            if tree and (tree.trunk != trunk or tree.size > self._largest_shared_tree):
                yield tree
                tree = None
            tree = tree or _Tree(trunk, [])
            tree.endings.append((number, ending))
        if tree:
            yield tree

    def _fitting(self, pairs: Sequence[Pair]) -> Iterator[tuple[int, Sequence[int], Sequence[int]]]:
        """An ending that is longer than the context is scored half a context at a time."""
        for number, (beginning, ending) in enumerate(pairs):
            size = self.context if len(ending) <= self.context else max(1, self.context // 2)
            for at in range(0, len(ending), size):
                yield number, [*beginning, *ending[:at]], ending[at : at + size]


def _row_length(size: int) -> int:
    return SHORTEST_ROW if size <= SHORTEST_ROW else 1 << (size - 1).bit_length()


def _laid_out(rows: list[list[_Tree]], count: int, length: int) -> tuple[Tokens, list[Any]]:
    """The tokens, and each target's pair, id, row and column."""
    grid, places = np.zeros((4, count, length), np.int32), []
    segments = itertools.count(1)
    for row, trees in enumerate(rows):
        cells: list[tuple[int, ...]] = []
        for trunk, endings in trees:
            shared = next(segments)
            cells += [(id, position, shared, shared) for position, id in enumerate(trunk)]
            fork = len(cells) - 1
            for number, ending in endings:
                own, columns = (
                    next(segments),
                    [fork, *range(len(cells), len(cells) + len(ending) - 1)],
                )
                cells += [(id, at, own, shared) for at, id in enumerate(ending[:-1], len(trunk))]
                places += [(number, id, row, at) for id, at in zip(ending, columns, strict=True)]
        grid[:, row, : len(cells)] = np.array(cells).T
    return Tokens(*grid), places


def _hidden(model: Transformer, params: Params, tokens: Tokens) -> Array:
    return model.forward(params, tokens)[0]


def _judged(model: Transformer, params: Params, hidden: Array, ids: Array) -> tuple[Array, Array]:
    logits = model.logits(params, hidden)
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, None], axis=1)[:, 0]
    return picked, logits.argmax(axis=1) != ids
