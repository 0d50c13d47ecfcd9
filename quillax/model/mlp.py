"""The stock feed-forward part."""

import flax.linen as nn
import jax

from quillax.model.layers import HiddenStates, Part
from quillax.model.mixers import Context

ACTIVATIONS = {"gelu": jax.nn.gelu, "relu": jax.nn.relu, "relu2": lambda x: jax.nn.relu(x) ** 2}


class MLP(Part):
    """down(activation(up(x))), or for SwiGLU, down(up(x) * silu(gate(x)))."""

    @nn.compact
    def __call__(self, x: HiddenStates, context: Context | None = None) -> HiddenStates:
        width, hidden = self.config.width, self.config.hidden_width
        y = self.linear("up", x, {"hidden": hidden, "width": width})
        if self.config.mlp == "swiglu":
            gate = self.linear("gate", x, {"hidden": hidden, "width": width})
            y = self.kernels.elementwise(lambda y, gate: y * jax.nn.silu(gate), y, gate)
        else:
            y = self.kernels.elementwise(ACTIVATIONS[self.config.mlp], y)
        return self.linear("down", y, {"width": width, "hidden": hidden}, gain=0)
