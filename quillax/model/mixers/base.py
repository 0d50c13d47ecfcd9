"""What every token mixer is given, and what it must provide."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from quillax.batch import PADDING
from quillax.model.kernels import Mask
from quillax.model.layers import HiddenStates, Part
from quillax.model.positions import Rotate

type State = PyTree[Array]
"""What a mixer remembers of earlier tokens. Every array has the batch as its first axis.

A `KVCache` in it grows with the tokens. Any other array has a fixed size, and starts as zeros.
"""


class Context(NamedTuple):
    """What a part may know about the tokens, beside their hidden states."""

    mask: Mask
    """Which tokens each may attend to, with the positions and segments of both."""
    rotate: Rotate
    """Applies RoPE to queries or keys, if the model has it."""
    is_cached: bool = False
    """Earlier tokens may have been read in earlier calls."""
    value_embeddings: HiddenStates | None = None
    """A second embedding of each token, which attention adds to its value projection's input."""

    @property
    def is_padding(self) -> Bool[Array, "#batch sequence"]:
        """Padding comes only after a row's real tokens, and must leave the state as it is."""
        return self.mask.queries.positions == PADDING

    @property
    def starts(self) -> Bool[Array, "#batch sequence"]:
        """Where a sequence begins, so that all before it must be forgotten."""
        positions, segments, prefix_segments = self.mask.queries
        starts = positions == 0
        if segments is None:
            return starts

        # A sequence also starts where the segment changes. The token before a row's first one is
        # in the cache, if there is one.
        segment_before_row = segments[:, :1]
        if self.is_cached and (cached := self.mask.keys.segments) is not None:
            slot = (positions[:, :1] - 1) % cached.shape[1]
            segment_before_row = jnp.take_along_axis(cached, slot, axis=1)
        previous = jnp.concatenate([segment_before_row, segments[:, :-1]], axis=1)
        continues = previous == segments
        if prefix_segments is not None:  # A continuation carries on from its shared prefix.
            continues |= previous == prefix_segments
        return (starts | ~continues) & ~self.is_padding


class Mixer(Part):
    """A part that passes information between tokens. docs/extending.md has the contract."""

    def __call__(
        self, x: HiddenStates, context: Context, state: State | None
    ) -> tuple[HiddenStates, State | None]:
        """The update to `x`, and the state after these tokens. With no cache, `state` is None."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    def init_state(self, batch: int, slots: int, dtype: str) -> State | None:
        """The state before any token. A `KVCache` in it should have these `slots` and `dtype`."""
        return None

    def flops_per_token(self, length: int, window: int | None) -> float:
        """Forward and backward, in rows of this length, without the hidden weights' matmuls."""
        return 0

    def recurrence(
        self,
        step: Callable[[State, PyTree[Array]], tuple[State, PyTree[Array]]],
        inputs: PyTree[Array],
        context: Context,
        state: State | None,
    ) -> tuple[PyTree[Array], State]:
        """Run `state, output = step(state, input)` along each row. Returns outputs and state.

        Inputs and outputs are [batch, sequence, ...], and `step` sees one position of them. The
        state is reset wherever a sequence starts, and padding leaves it alone.
        """
        if state is None:
            state = self.init_state(len(jax.tree.leaves(inputs)[0]), 0, "float32")

        def select_rows(condition: Array, chosen: State, otherwise: State) -> State:
            def where(a: Array, b: Array) -> Array:
                return jnp.where(jnp.expand_dims(condition, range(1, a.ndim)), a, b).astype(a.dtype)

            return jax.tree.map(where, chosen, otherwise)

        def scan_step(before: State, token: PyTree[Array]) -> tuple[State, PyTree[Array]]:
            value, starts, is_padding = token
            before = select_rows(starts, jax.tree.map(jnp.zeros_like, before), before)
            after, output = step(before, value)
            return select_rows(is_padding, before, after), output

        def swap_batch_and_time(tree: PyTree[Array]) -> PyTree[Array]:
            return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)

        tokens = swap_batch_and_time((inputs, context.starts, context.is_padding))
        state, outputs = jax.lax.scan(scan_step, state, tokens)
        return swap_batch_and_time(outputs), state
