"""LFM2's gated short convolution."""

import operator

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from quillax.model.layers import HiddenStates
from quillax.model.mixers.base import Context, Mixer

History = Float[Array, "batch taps-1 width"]
"""The convolution's latest inputs, oldest first."""


class ShortConvolution(Mixer):
    """C * conv(B * u), projected. The gates B and C and the input u are projections of x."""

    @nn.compact
    def __call__(
        self, x: HiddenStates, context: Context, state: History | None
    ) -> tuple[HiddenStates, History]:
        width, taps = self.config.width, self.config.convolution_size
        u, input_gate, output_gate = (
            self.linear(name, x, {"hidden": width, "width": width})
            for name in ("input", "input_gate", "output_gate")
        )
        shape = {"hidden": width, "taps": taps}
        filters = self.weight("filter", shape, std=taps**-0.5, role="vector")

        u = self.kernels.elementwise(operator.mul, u, input_gate)
        y, state = causal_convolution(u, filters, context, state)
        if self.config.has_bias("filter"):
            y = self.kernels.add_bias(y, self.weight("filter_bias", {"hidden": width}))
        y = self.kernels.elementwise(operator.mul, y, output_gate)
        return self.linear("projection", y, {"width": width, "hidden": width}, gain=0), state

    def init_state(self, batch: int, slots: int, dtype: str) -> History:
        return jnp.zeros((batch, self.config.convolution_size - 1, self.config.width))

    def flops_per_token(self, length: int, window: int | None) -> float:
        return 6 * self.config.convolution_size * self.config.width


def causal_convolution(
    x: HiddenStates, filters: Float[Array, "width taps"], context: Context, history: History | None
) -> tuple[HiddenStates, History]:
    """y[t] = sum over i of filters[:, -1 - i] * x[t - i], for each channel, within a sequence."""
    batch, length, width = x.shape
    history_length = filters.shape[1] - 1
    if history is None:
        history = jnp.zeros((batch, history_length, width), x.dtype)
    inputs = jnp.concatenate([history, x], axis=1)
    # Number the row's sequences. The history belongs to 0, which the row may continue.
    segments = jnp.cumsum(context.starts, axis=1)[..., None]
    input_segments = jnp.pad(segments, ((0, 0), (history_length, 0), (0, 0)))

    y = jnp.zeros(x.shape)
    for tap in range(history_length + 1):
        shifted = slice(tap, tap + length)
        is_same_sequence = input_segments[:, shifted] == segments
        y += filters[:, tap] * jnp.where(is_same_sequence, inputs[:, shifted], 0)

    # The new history is the last inputs before any padding, less those of earlier sequences.
    real_tokens = jnp.sum(~context.is_padding, axis=1)
    history_indices = (real_tokens[:, None] + jnp.arange(history_length))[..., None]
    last_segment_inputs = jnp.where(input_segments == segments[:, -1:], inputs, 0)
    return y.astype(x.dtype), jnp.take_along_axis(last_segment_inputs, history_indices, axis=1)
