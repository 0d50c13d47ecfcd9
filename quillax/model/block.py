"""One Transformer block. Every branch ends in a zero matrix, so a new block adds nothing."""

import flax.linen as nn
import jax
from jaxtyping import Array

from quillax.model.attention import Attention, CrossAttention
from quillax.model.cache import LayerCache
from quillax.model.kernels import Mask
from quillax.model.layers import Part, Stream
from quillax.model.positions import Rotate
from quillax.model.source import Source

ACTIVATIONS = {"gelu": jax.nn.gelu, "relu": jax.nn.relu, "relu2": lambda x: jax.nn.relu(x) ** 2}


class MLP(Part):
    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        width, hidden = self.config.width, self.config.hidden_width
        y = self.linear("up", x, {"hidden": hidden, "width": width})
        if self.config.mlp == "swiglu":
            gate = self.linear("gate", x, {"hidden": hidden, "width": width})
            y = self.kernels.elementwise(lambda y, gate: y * jax.nn.silu(gate), y, gate)
        else:
            y = self.kernels.elementwise(ACTIVATIONS[self.config.mlp], y)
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
        source: Source | None = None,
        values: Stream | None = None,
    ) -> tuple[Stream, LayerCache | None]:
        parts = self.config, self.kernels

        def norm(place: str, branch: str, x: Stream) -> Stream:
            return self.norm(f"{branch}_norm", x) if self.config.norm_place == place else x

        attention = Attention(*parts, name="attention")
        y, cache = attention(norm("pre", "attention", x), mask, rotate, cache, values)
        x = norm("post", "attention", x + self.dropout(y, dropout_keys, site=0))

        if source is not None:
            y, cache = CrossAttention(*parts, name="cross")(norm("pre", "cross", x), source, cache)
            x = norm("post", "cross", x + self.dropout(y, dropout_keys, site=2))

        y = MLP(*parts, name="mlp")(norm("pre", "mlp", x))
        return norm("post", "mlp", x + self.dropout(y, dropout_keys, site=1)), cache
