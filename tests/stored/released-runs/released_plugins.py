"""A block and an optimizer of one's own. From the folder above this one:

    export PYTHONPATH=.
    quillax train runs/mine --data book.txt --model.block examples.plugins:ParallelBlock \
        --optimizer.name examples.plugins:lion
    quillax generate runs/mine --prompt Once --allow-plugin examples.plugins:ParallelBlock
"""

import flax.linen as nn
import optax

from quillax.model.attention import Attention
from quillax.model.block import MLP
from quillax.model.layers import Part


class ParallelBlock(Part):
    """Attention and the MLP read the same input, as in GPT-J, and a learned gain mixes them in."""

    @nn.compact
    def __call__(self, x, mask, rotate, cache=None, dropout_keys=None):
        y = self.norm("norm", x)
        attended, cache = Attention(self.config, self.kernels, name="attention")(
            y, mask, rotate, cache
        )
        update = attended + MLP(self.config, self.kernels, name="mlp")(y)
        gain = self.weight("gain", {"width": self.config.width}, mean=1.0)
        return x + gain * self.dropout(update, dropout_keys, site=0), cache


def lion(model, config, learning_rate, weight_decay):
    """The rate and the decay are traced values, which follow the run's schedule."""
    return optax.lion(learning_rate, b1=config.first_beta, weight_decay=weight_decay)
