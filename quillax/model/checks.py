"""Checks that a model with plug-in parts follows the rules in docs/extending.md.

A part that breaks one would otherwise train to a fine loss, and then generate nonsense.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import flax.errors
import jax
import numpy as np
from flax.traverse_util import flatten_dict

from quillax.batch import PADDING, Tokens
from quillax.config import ModelConfig
from quillax.errors import InputError
from quillax.model.auxiliary import Aux
from quillax.model.cache import Cache
from quillax.model.kernels import Kernels
from quillax.model.kernels.hardware import Device
from quillax.model.transformer import Transformer
from quillax.model.weights import Weight, initial_params, map_weights

ROWS = 2
LONGEST_ROW = 80
VOCABULARY = 64
LARGEST_WIDTH = 1024

# Relative to the largest hidden state. Cached decoding compiles to another program than the
# forward pass, and so rounds differently.
SAME_PROGRAM_TOLERANCE = 1e-4
OTHER_PROGRAM_TOLERANCE = 2e-3


@functools.cache
def check_parts(config: ModelConfig) -> None:
    """Raise an InputError that names the first rule that the model's plug-ins break, if any."""
    rules = (
        _Probe.check_causality,
        _Probe.check_independence,
        _Probe.check_decoding,
        _Probe.check_packing,
    )
    _check(config, _Probe.check_collections, *rules)


@functools.cache
def check_decoding(config: ModelConfig) -> None:
    """Only the rule that generation depends on. A plug-in may have changed since it trained."""
    _check(config, _Probe.check_decoding)


def _check(config: ModelConfig, *rules: "Callable[[_Probe], None]") -> None:
    if not config.plugins or config.context < 4:
        return
    try:
        with jax.default_matmul_precision("highest"):
            probe = _Probe(config)
            for rule in rules:
                rule(probe)
    except flax.errors.FlaxError as error:
        raise InputError(f"{_subject(config)} cannot run as a part: {error}") from None


def _subject(config: ModelConfig) -> str:
    return f"The plug-in {' or '.join(config.plugins)}"


class _Probe:
    """One repeat of the layer pattern, with random weights and tokens, to check the rules on."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config = _shrunk(config)
        kernels = Kernels(platform=Device.current().platform, runs_once=True)
        model = Transformer(config, kernels, vocab_size=VOCABULARY)
        self.forward = kernels.jit(lambda params, *inputs: model.apply({"params": params}, *inputs))
        self.rng = np.random.default_rng(0)
        self.length = min(config.context, LONGEST_ROW)
        initial = kernels.jit(lambda: initial_params(model, jax.random.key(0)))()
        self.params = jax.device_put(map_weights(self._perturbed, model, initial))

        self.ids, self.other_ids = self.rng.integers(0, VOCABULARY, (2, ROWS, self.length))
        self.source = Tokens(self.other_ids[:, :3]) if config.has_source else None
        self.expected = self._hidden(self.ids)
        if not np.isfinite(self.expected).all():
            raise InputError(f"{_subject(config)} gives NaN or infinity on random weights.")

    def check_collections(self) -> None:
        for sown in self.forward(self.params, Tokens(self.ids, source=self.source)).sown:
            for collection, *_, name in flatten_dict(sown):
                if collection not in Aux._fields:
                    raise InputError(
                        f"{_subject(self.config)} puts {name!r} in the Flax collection "
                        f"{collection!r}, which training would drop. Only 'losses' and "
                        "'statistics' are read."
                    )

    def check_causality(self) -> None:
        if not self.config.is_causal:
            return
        for cut in range(1, self.length):
            ids = np.where(np.arange(self.length) < cut, self.ids, (self.ids + 1) % VOCABULARY)
            self._require(
                self._hidden(ids)[:, :cut],
                self.expected[:, :cut],
                SAME_PROGRAM_TOLERANCE,
                f"is not causal: the tokens from position {cut} on change its output before them. "
                "It would learn to copy its targets",
            )

    def check_independence(self) -> None:
        self._require(
            self._hidden(np.stack([self.ids[0], self.other_ids[1]]))[0],
            self.expected[0],
            SAME_PROGRAM_TOLERANCE,
            "does not keep rows independent: one row of a batch changes its output for another",
        )

    def check_decoding(self) -> None:
        """As the engine does: a reused cache, padded chunks of a prompt, and then single tokens."""
        if not self.config.is_causal:
            return
        source_length = 0 if self.source is None else self.source.ids.shape[1]
        positions = np.tile(np.arange(source_length + self.length), (ROWS, 1))
        source = self.source
        if source is not None:
            source = source._replace(positions=positions[:, :source_length])
        cache = Cache.empty(self.config, ROWS, source_length + self.length)

        def feed(ids: np.ndarray, start: int, count: int, padding: int) -> np.ndarray:
            nonlocal cache
            span = slice(start, start + count)
            edges = (0, 0), (0, padding)
            padded = np.pad(positions[:, source_length:][:, span], edges, constant_values=PADDING)
            tokens = Tokens(np.pad(ids[:, span], edges), padded, source=source)
            hidden, cache, _ = self.forward(self.params, tokens, cache)
            return np.asarray(hidden)[:, :count]

        chunk = self.length // 3
        feed(self.other_ids, 0, chunk, padding=2)  # Leaves stale state in the cache.
        pieces = [feed(self.ids, start, chunk, padding=2) for start in (0, chunk)]
        pieces += [feed(self.ids, at, 1, padding=0) for at in range(2 * chunk, self.length)]
        self._require(
            np.concatenate(pieces, axis=1),
            self.expected,
            OTHER_PROGRAM_TOLERANCE,
            "breaks the rule that cached decoding equals the forward pass. All that it needs of "
            "earlier tokens must be in the state that its init_state declares, which padding must "
            "leave alone and a new sequence must reset",
        )

    def check_packing(self) -> None:
        """Two documents in a row. A change to the first must not show in the second."""
        cut = self.length // 3
        indices = np.arange(self.length)
        is_second = indices >= cut
        positions = np.tile(np.where(is_second, indices - cut, indices), (ROWS, 1))
        segments = np.tile(np.where(is_second, 2, 1), (ROWS, 1))
        source = self.source
        if source is not None:
            source = source._replace(segments=np.full_like(source.ids, 2))

        def second_document(first: np.ndarray) -> np.ndarray:
            tokens = Tokens(np.where(is_second, self.ids, first), positions, segments, None, source)
            return np.asarray(self.forward(self.params, tokens).hidden)[:, cut:]

        self._require(
            second_document(self.other_ids),
            second_document(self.ids),
            SAME_PROGRAM_TOLERANCE,
            "does not keep packed documents apart: one changes its output for the next. It must "
            "follow the mask, or forget everything at context.starts",
        )

    def _hidden(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self.forward(self.params, Tokens(ids, source=self.source)).hidden)

    def _perturbed(self, weight: Weight, value: Any) -> np.ndarray:
        """Add noise, since output projections start at zero, which would hide any fault."""
        if weight.role == "vector":  # Bounded away from zero, so that no gain is left at zero.
            noise = self.rng.uniform(0.05, 0.25, weight.shape)
        else:
            noise = self.rng.standard_normal(weight.shape, np.float32) * weight.fan_in**-0.5
        return (np.asarray(value) + noise).astype(value.dtype)

    def _require(self, got: np.ndarray, wanted: np.ndarray, tolerance: float, fault: str) -> None:
        if not np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max():
            raise InputError(f"{_subject(self.config)} {fault}. See docs/extending.md.")


def _shrunk(config: ModelConfig) -> ModelConfig:
    """The same parts, in a model that any device can hold."""
    config = replace(config, layers=config.period, vocab_size=None)
    if config.width <= LARGEST_WIDTH:
        return config
    kv_heads = 8 if config.resolved_kv_heads == config.heads else 2
    return replace(config, width=LARGEST_WIDTH, heads=8, kv_heads=kv_heads, head_dim=None)
