"""One Transformer block. Both branches end in a zero matrix, so a new block is the identity."""

import flax.linen as nn
import jax
from jaxtyping import Array

from quillax.model.attention import Attention
from quillax.model.cache import LayerCache
from quillax.model.kernels import Mask
from quillax.model.layers import Part, Stream
from quillax.model.positions import Rotate


class MLP(Part):
    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        width, hidden = self.config.width, self.config.hidden_width
        y = self.linear("up", x, {"hidden": hidden, "width": width})
        if self.config.mlp == "swiglu":
            y *= jax.nn.silu(self.linear("gate", x, {"hidden": hidden, "width": width}))
        else:
            y = jax.nn.gelu(y, approximate=True)
        return self.linear("down", y, {"width": width, "hidden": hidden}, gain=0)


class Block(Part):
    @nn.compact
    def __call__(
        self,
        x: Stream,
        mask: Mask,
        rotate: Rotate,
        cache: LayerCache | None = None,
        dropout_keys: Array | None = None,
    ) -> tuple[Stream, LayerCache | None]:
        attention = Attention(self.config, self.kernels, name="attention")
        mlp = MLP(self.config, self.kernels, name="mlp")

        attended, cache = attention(self.norm("attention_norm", x), mask, rotate, cache)
        x += self.dropout(attended, dropout_keys, site=0)
        x += self.dropout(mlp(self.norm("mlp_norm", x)), dropout_keys, site=1)
        return x, cache
