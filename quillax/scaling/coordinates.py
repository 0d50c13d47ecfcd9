"""The coordinate check of muP (Yang et al. 2022): does an update do as much at any width?"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from quillax.batch import Batch, Tokens
from quillax.config import Config
from quillax.data.batching.batches import Batches
from quillax.data.packed_corpus import open_data
from quillax.errors import InputError
from quillax.model import Kernels, Params, Transformer
from quillax.model.kernels.runtime import enable_compile_cache
from quillax.train.step import StepInputs, initial_state, key_data, train_step

STEPS = 4
FLAT = 0.25


@dataclass(frozen=True)
class CoordinateCheck:
    rows: list[dict[str, Any]]
    """For each width, the root-mean-square change in each kind of activation."""
    slopes: dict[str, float]
    """Of log change against log width."""
    is_flat: bool


def coordinate_check(config: Config, widths: Sequence[float]) -> CoordinateCheck:
    """Steps are at the peak rate. The depth and the size of a head stay as `config` has them."""
    size = config.model.resolved_head_dim
    if len(set(widths)) < 2 or any(width % size or width < size for width in widths):
        raise InputError(f"Give two widths or more, each a multiple of the head size, {size}.")
    enable_compile_cache()
    corpus = open_data(config)
    config = config.updated(
        {"train": {"sequence_length": corpus.packed_length or config.row_length}}
    )
    batches, rows = Batches(corpus, config), []
    for width in map(int, widths):
        shape = {"width": width, "heads": width // size, "kv_heads": None}
        wide = config.updated(
            {"model": shape, "optimizer": {"warmup": 0, "decay": 0, "schedule": "wsd"}}
        )
        model = Transformer.sized(
            wide.model, corpus.tokenizer.vocab_size, Kernels(platform=jax.default_backend())
        )
        inputs = [
            (batches.at(step), StepInputs.at(wide, step, STEPS)) for step in range(1, STEPS + 1)
        ]
        stacked = jax.tree.map(lambda *steps: np.stack(steps), *inputs)
        changes = model.kernels.jit(functools.partial(_changes, model, wide))(*stacked)
        rows.append({"width": width} | {name: float(value) for name, value in changes.items()})
    slopes = {
        name: float(np.polyfit(np.log(widths), np.log([row[name] for row in rows]), 1)[0])
        for name in changes
        if all(row[name] > 0 for row in rows)
    }
    return CoordinateCheck(
        rows, slopes, bool(slopes) and all(abs(s) < FLAT for s in slopes.values())
    )


def _changes(model: Transformer, config: Config, batches: Batch, inputs: StepInputs) -> Any:
    def step(state: Any, each: tuple[Batch, StepInputs]) -> Any:
        batch = jax.tree.map(lambda x: x[None], each[0])
        return train_step(model, config.optimizer, state, batch, each[1])

    first = initial_state(model, config.optimizer, key_data(config.train.seed))
    last, _ = jax.lax.scan(step, first, (batches, inputs))
    tokens = jax.tree.map(lambda x: x[0], batches.tokens)
    before, after = (_activations(model, state.params, tokens) for state in (first, last))
    return jax.tree.map(lambda a, b: jnp.sqrt(jnp.mean((a - b) ** 2)), before, after)


def _activations(model: Transformer, params: Params, tokens: Tokens) -> dict[str, jax.Array]:
    seen: dict[str, jax.Array] = {}

    def watch(call: Any, arguments: Any, options: Any, context: Any) -> Any:
        result = call(*arguments, **options)
        if context.method_name == "_blocks":
            seen.update(embedding=arguments[0], blocks=result[0] - arguments[0])
        return result

    with nn.intercept_methods(watch):
        hidden, _ = model.forward(params, tokens)
    return seen | {"logits": model.logits(params, hidden)}
