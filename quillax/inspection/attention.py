"""Every layer's and head's attention weights for one text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from quillax.batch import Tokens
from quillax.errors import InputError
from quillax.language_model import LanguageModel
from quillax.model import Params
from quillax.model.kernels import Kernels, attention, matmul
from quillax.tokenizers.tokenizer import Tokenizer

MOST_WEIGHTS = 2**23


class AttentionMap(NamedTuple):
    """`weights[layer, head, i, j]` is the attention weight of query i on key j.

    The first axis counts attention layers only.
    """

    name: str
    query_ids: list[int]
    key_ids: list[int]
    weights: np.ndarray


@dataclass(frozen=True)
class _RecordingKernels(Kernels):
    seen: list[jax.Array] = field(default_factory=list, compare=False)

    def attention(self, q: Any, k: Any, v: Any, mask: Any, bias: Any = None, **rest: Any) -> Any:
        weights = attention.attention_weights(q, k, mask, bias, matmul.float32)
        self.seen.append(weights.reshape(*q.shape[1:3], -1))
        return super().attention(q, k, v, mask, bias, **rest)


def attention_maps(lm: LanguageModel, text: str, target: str | None = None) -> list[AttentionMap]:
    """An encoder-decoder has three maps. By default its target is its own greedy output."""
    config, ids = lm.config.model, lm.prompt_ids(text)
    if target is not None:
        config.require("A target", "encoder-decoder")
    if not ids:
        raise InputError("The text is empty. Give a sentence.")
    tokens, outputs = Tokens(np.array([ids])), ids
    if config.has_source:
        output = lm.generate(text, temperature=0)[0].token_ids if target is None else target
        start = lm.tokenizer.end_of_text
        ids = [start, *ids]
        outputs = [start, *lm.prompt_ids(output, limited=False)][: config.context]
        tokens = Tokens(np.array([outputs]), source=Tokens(np.array([ids])))
    most = int((MOST_WEIGHTS / config.layers / config.heads) ** 0.5)
    if (length := max(len(ids), len(outputs))) > most:
        raise InputError(f"The text has {length:,} tokens, and {most:,} can be shown. Shorten it.")

    def record(params: Params, tokens: Tokens) -> list[jax.Array]:
        kernels = _RecordingKernels(**vars(replace(lm.model.kernels, mesh=None)))
        with jax.disable_jit():  # So that every layer is traced, and here.
            lm.model.clone(kernels=kernels).forward(params, tokens)
        return kernels.seen

    seen = jax.device_get(replace(lm.model.kernels, runs_once=True).jit(record)(lm.params, tokens))
    if not seen:
        raise InputError("This model has no attention layers.")
    if not config.has_source:
        return [AttentionMap("self", ids, ids, np.stack(seen))]
    # Each decoder layer attends to itself, and then to the source.
    encoder, decoder = seen[: config.layers], seen[config.layers :]
    return [
        AttentionMap("cross", outputs, ids, np.stack(decoder[1::2])),
        AttentionMap("encoder", ids, ids, np.stack(encoder)),
        AttentionMap("decoder", outputs, outputs, np.stack(decoder[::2])),
    ]


def by_character(
    tokenizer: Tokenizer, found: AttentionMap
) -> tuple[list[str], list[str], np.ndarray]:
    """Labels and weights, with tokens joined wherever they split a character.

    A character's weights are summed over its tokens as keys, and averaged over them as queries.
    """
    rows, columns = (
        _character_boundaries(tokenizer, ids) for ids in (found.query_ids, found.key_ids)
    )
    weights = np.add.reduceat(found.weights, columns[:-1], axis=3)
    weights = np.add.reduceat(weights, rows[:-1], axis=2)

    def labels(ids: Sequence[int], starts: list[int]) -> list[str]:
        return [tokenizer.spelling(ids[a:b]) for a, b in itertools.pairwise(starts)]

    return (
        labels(found.query_ids, rows),
        labels(found.key_ids, columns),
        weights / np.diff(rows)[:, None],
    )


def _character_boundaries(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """The index of each token that starts a character, and then the number of tokens."""
    # UTF-8's continuation bytes are 0x80 to 0xBF.
    continues = [b"\x80" <= tokenizer.decode_bytes([token]) < b"\xc0" for token in ids]
    return [index for index in range(len(ids)) if index == 0 or not continues[index]] + [len(ids)]
