"""Plug-ins for tests. Most break one rule of docs/extending.md."""

import flax.linen as nn
import jax.numpy as jnp

from examples.parts import MinGRU
from quillax.model.block import Block
from quillax.model.layers import Part
from quillax.model.mixers import Context, Mixer
from quillax.model.mixers.convolution import ShortConvolution
from quillax.model.roles import with_role


class Wrapper(Part):
    """A whole block: the stock one, and then a change through a matrix that starts as zeros."""

    @nn.compact
    def __call__(self, x, mask, rotate, cache=None, dropout_keys=None):
        block = Block(self.config, self.kernels, name="stock")
        x, cache = block(x, mask, rotate, cache, dropout_keys)
        shape = {"width": self.config.width, "hidden": self.config.width}
        return x + self.linear("extra", self.change(x), shape, gain=0), cache


class SeesNextToken(Wrapper):
    def change(self, x):
        return jnp.pad(x[:, 1:], ((0, 0), (0, 1), (0, 0)))


class ConvolvesWithoutState(Wrapper):
    def change(self, x):
        return nn.Conv(self.config.width, (3,), padding="CAUSAL")(x)


class MixesRows(Wrapper):
    def change(self, x):
        return x - x.mean(axis=0)


class SowsElsewhere(Wrapper):
    def change(self, x):
        self.sow("intermediates", "balance", x.mean())
        return x


class NeedsRandomness(Wrapper):
    def change(self, x):
        return nn.Dropout(0.1, deterministic=False)(x)


class StockLayers(Wrapper):
    def change(self, x):
        small = with_role(nn.initializers.normal(0.1), "vector")
        x = nn.Conv(48, (1,), name="pointwise")(nn.LayerNorm(name="norm")(x))
        x = nn.Dense(self.config.width, kernel_init=small, name="declared")(x)
        self.sow("losses", "size", jnp.full(x.shape, 0.25))
        self.sow("statistics", "constant", 3.0)
        return x


class BlockWithState(Part):
    @nn.compact
    def __call__(self, x, mask, rotate, cache=None, dropout_keys=None):
        context = Context(mask, rotate, is_cached=cache is not None)
        y, cache = ShortConvolution(self.config, self.kernels)(x, context, cache)
        return x + y, cache

    init_state = ShortConvolution.init_state


class ResetsOnlyAtFirstToken(MinGRU):
    def recurrence(self, step, inputs, context, state):
        positions = context.mask.queries.positions.at[:, 1:].add(1000)
        positions = jnp.where(context.is_padding, -1, positions)
        queries = context.mask.queries._replace(positions=positions, segments=None)
        mask = type(context.mask)(queries, queries)
        return super().recurrence(step, inputs, context._replace(mask=mask), state)


class ReadsPadding(MinGRU):
    def recurrence(self, step, inputs, context, state):
        positions = jnp.where(context.is_padding, 1, context.mask.queries.positions)
        queries = context.mask.queries._replace(positions=positions)
        mask = type(context.mask)(queries, queries)
        return super().recurrence(step, inputs, context._replace(mask=mask), state)


class LosesState(MinGRU):
    def __call__(self, x, context, state):
        return super().__call__(x, context, state)[0], None


class Pointwise(Mixer):
    def __call__(self, x, context, state):
        return jnp.tanh(x), state
