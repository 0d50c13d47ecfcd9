"""Loss, perplexity and bits per byte of some text."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from quillax import sharding
from quillax.batch import UNSCORED, Batch
from quillax.config import ModelConfig
from quillax.data.batching.masking import masked
from quillax.data.batching.packing import PackedRows
from quillax.data.batching.scoring import scoring_batches
from quillax.data.storage.stream import TokenStream
from quillax.data.storage.token_files import check_ids
from quillax.errors import InputError
from quillax.model import Params, Transformer
from quillax.model.kernels import JIT_CACHE_SIZE
from quillax.tokenizers.tokenizer import Tokenizer

TOKENS_PER_DEVICE = 2048
LONGEST_EXTRAPOLATION = 2**14

type Scorable = TokenStream | PackedRows | Iterable[np.ndarray]
"""Packed rows, or tokens in order with end-of-text between documents."""


def perplexity_of(loss: float) -> float:
    """exp(loss), or infinity where that would overflow."""
    return math.inf if loss > 700 else math.exp(loss)


@dataclass(frozen=True)
class Score:
    """`loss` is nats a token, over `tokens` tokens."""

    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int

    @classmethod
    def of(cls, loss: float, bytes_per_token: float, tokens: int) -> "Score":
        perplexity = perplexity_of(loss)
        return cls(loss, perplexity, loss / math.log(2) / bytes_per_token, tokens)

    @classmethod
    def mixed(cls, scores: Sequence["Score"], weights: Sequence[float]) -> "Score":
        """The score of text that draws its tokens from each source by weight."""
        if len(scores) == 1:
            return scores[0]
        loss = np.average([score.loss for score in scores], weights=weights)
        bytes_per_token = [score.loss / math.log(2) / score.bits_per_byte for score in scores]
        mean_bytes = np.average(bytes_per_token, weights=weights)
        return cls.of(float(loss), float(mean_bytes), sum(score.tokens for score in scores))


def window_sizes(model: ModelConfig, context: int | None, stride: int | None) -> tuple[int, int]:
    """The context and stride to score with, by default the model's own context."""
    context = model.context if context is None else context
    stride = context if stride is None else stride
    if model.positions == "learned" and context > model.context:
        raise InputError(
            f"context is {context:,}, but this model learnt a vector for each of its "
            f"{model.context:,} positions, and has none for later ones."
        )
    longest = max(model.context, LONGEST_EXTRAPOLATION)
    if not 1 <= context <= longest:
        raise InputError(f"context is {context:,}, but must be from 1 to {longest:,}.")
    if stride != context:
        model.require("stride", "decoder")
    if not 1 <= stride <= context:
        raise InputError(f"stride is {stride:,}, but must be from 1 to the context, {context:,}.")
    return context, stride


@functools.lru_cache(JIT_CACHE_SIZE)
def _jitted_loss(model: Transformer) -> Callable[[Params, Batch], tuple[jax.Array, jax.Array]]:
    return model.kernels.jit(model.loss)


def score_batches(
    batches: Iterable[Batch],
    loss: Callable[[Batch], jax.Array],
    tokenizer: Tokenizer,
    report: Callable[[int], None],
) -> Score:
    """The score of all the batches' targets, from each batch's summed loss."""
    nats, tokens, text_bytes = 0.0, 0, 0
    pending: jax.Array | float = 0.0
    for batch in batches:
        targets = np.asarray(batch.targets[batch.targets != UNSCORED])
        check_ids(targets, tokenizer, "The text to score")
        # Each loss is read one batch late, so that the device always has work queued.
        previous, pending = pending, loss(batch)
        nats += float(previous)
        tokens += len(targets)
        text_bytes += int(tokenizer.byte_lengths[targets].sum())
        report(tokens)
    if not text_bytes:
        raise InputError("There is no text to score: 0 tokens, and at least 1 is needed.")
    return Score.of((nats + float(pending)) / tokens, text_bytes / tokens, tokens)


class Scorer:
    """Scores each token of each document once, after an end-of-text token.

    An encoder is scored on the tokens that are masked, which are always the same ones.
    """

    def __init__(
        self, model: Transformer, tokenizer: Tokenizer, context: int, rows: int | None = None
    ) -> None:
        self.tokenizer, self.context, self.mesh = tokenizer, context, model.kernels.mesh
        replicas = sharding.shards(self.mesh, "batch") if self.mesh else 1
        self.rows = replicas * (rows or max(1, TOKENS_PER_DEVICE // context))
        self._loss = _jitted_loss(model)
        self._is_masked_lm = not model.config.is_causal

    def score(
        self,
        params: Params,
        source: Scorable,
        stride: int | None = None,
        report: Callable[[int], None] = lambda _: None,
        most_batches: int | None = None,
    ) -> Score:
        batches = self._batches(source, stride or self.context)
        return score_batches(
            itertools.islice(batches, most_batches),
            lambda batch: self._loss(params, self._on_devices(batch))[0],
            self.tokenizer,
            report,
        )

    def _batches(self, source: Scorable, stride: int) -> Iterable[Batch]:
        if isinstance(source, PackedRows):
            return source.batches(self.rows)
        blocks = source.blocks() if isinstance(source, TokenStream) else source
        end_of_text = self.tokenizer.end_of_text
        batches = scoring_batches(blocks, end_of_text, self.rows, self.context, stride)
        return (
            itertools.starmap(self._masked, enumerate(batches)) if self._is_masked_lm else batches
        )

    def _masked(self, number: int, batch: Batch) -> Batch:
        ids = np.where(batch.targets == UNSCORED, self.tokenizer.end_of_text, batch.targets)
        check_ids(ids, self.tokenizer, "The text to score")
        rows = number * self.rows + np.arange(self.rows)
        return masked(batch.tokens._replace(ids=ids), self.tokenizer, rows)

    def _on_devices(self, batch: Batch) -> Batch:
        if self.mesh is None:
            return batch
        placed = sharding.named(self.mesh, "batch", "sequence")
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, placed, x.__getitem__), batch
        )
