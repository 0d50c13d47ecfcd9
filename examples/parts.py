"""A token mixer and a feed-forward part of one's own. From the folder above this one:

    export PYTHONPATH=.
    quillax train runs/parts --data book.txt --model.pattern examples.parts:MinGRU attention \
        --model.feed-forward examples.parts:Experts
    quillax generate runs/parts --prompt Once \
        --allow-plugin examples.parts:MinGRU --allow-plugin examples.parts:Experts

docs/extending.md has the contract.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from quillax.model.layers import Part
from quillax.model.mixers import Mixer


class MinGRU(Mixer):
    """h = (1 - z) h + z u, where the gate z and the input u read the current token alone."""

    @nn.compact
    def __call__(self, x, context, state):
        width = self.config.width
        u = self.linear("input", x, {"hidden": width, "width": width})
        z = nn.sigmoid(self.linear("gate", x, {"hidden": width, "width": width}))

        def step(h, token):
            u, z = token
            h = (1 - z) * h + z * u
            return h, h

        h, state = self.recurrence(step, (u, z), context, state)
        return self.linear("projection", h, {"width": width, "hidden": width}, gain=0), state

    def init_state(self, batch, slots, dtype):
        return jnp.zeros((batch, self.config.width))

    def flops_per_token(self, length, window):
        return 3 * 4 * self.config.width  # Four a channel, and twice that in the backward pass.


class Experts(Part):
    """Each token takes the top two of four MLPs. For clarity, all four are computed."""

    count: int = 4
    active: int = 2
    balance: float = 0.01

    @nn.compact
    def __call__(self, x, context):
        width, hidden = self.config.width, self.config.hidden_width // self.active
        share = self.active / self.count
        shape = {"experts": self.count, "hidden": hidden, "width": width}
        up = self.weight("up", shape, std=width**-0.5, active_share=share)
        shape = {"experts": self.count, "width": width, "hidden": hidden}
        down = self.weight("down", shape, active_share=share)

        probabilities = nn.softmax(nn.Dense(self.count, name="router")(x))  # A stock Flax layer.
        _, top = jax.lax.top_k(probabilities, self.active)
        is_chosen = jax.nn.one_hot(top, self.count).sum(axis=2)

        # Switch Transformer's balancing loss, for each row. Both are 1 when the load is even.
        load = is_chosen.mean(axis=1) / share
        imbalance = jnp.sum(load * probabilities.mean(axis=1), axis=1)
        self.sow("losses", "balance", self.balance * imbalance)
        self.sow("statistics", "busiest_expert", load.max(axis=1))

        y = nn.gelu(jnp.einsum("bsw,ehw->bseh", x, up))
        return jnp.einsum("bseh,bse,ewh->bsw", y, probabilities * is_chosen, down)
