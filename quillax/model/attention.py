"""Self-attention and cross-attention. The formula is in kernels/attention.py."""

import flax.linen as nn
import jax.numpy as jnp

from quillax.model.cache import LayerCache
from quillax.model.kernels import Mask
from quillax.model.layers import Part, Stream
from quillax.model.positions import SCHEMES, Heads, Rotate
from quillax.model.shift import shifted_keys
from quillax.model.source import Source

GATE_CHANNELS = 16


class Attention(Part):
    @nn.compact
    def __call__(
        self,
        x: Stream,
        mask: Mask,
        rotate: Rotate,
        cache: LayerCache | None,
        values: Stream | None = None,
    ) -> tuple[Stream, LayerCache | None]:
        """`values` are the tokens' value embeddings, if the model has them."""
        q, k = (rotate(_heads(self, name, x)) for name in ("query", "key"))
        gain = {"channels": self.config.width}
        valued = x if values is None else x + values * self.weight("value_gain", gain, mean=1.0)
        v = _heads(self, "value", valued)
        if cache is not None:
            k, v = cache = cache.written(k, v, mask.queries.positions)
        if self.config.key_shift:
            k = shifted_keys(k, mask.keys)
        bias = SCHEMES[self.config.positions](self.config, name="positions").bias(q)
        y = self.kernels.attention(q, k, v, mask, bias, cached=cache is not None)
        return _joined(self, y * self._gates(x) if self.config.attention_gate else y), cache

    def _gates(self, x: Stream) -> Heads:
        """From 0 to 2, so a head that has nothing to say can be silent."""
        x = x[..., :GATE_CHANNELS]
        weight = self.weight("gate", {"heads": self.config.heads, "channels": x.shape[2]})
        return 2 * nn.sigmoid(jnp.einsum("bsc,hc->bhs", x, weight, precision="highest"))[..., None]


class CrossAttention(Part):
    """Queries from the target, and keys and values from the encoded source."""

    @nn.compact
    def __call__(
        self, x: Stream, source: Source, cache: LayerCache | None
    ) -> tuple[Stream, LayerCache | None]:
        if source.states is not None:
            k, v = (_heads(self, name, source.states) for name in ("key", "value"))
            cache = cache and cache.written(k, v, source.positions)
        k, v = cache or (k, v)
        q = _heads(self, "query", x)
        y = self.kernels.attention(q, k, v, source.mask, cached=cache is not None)
        return _joined(self, y), cache


def _heads(part: Part, name: str, x: Stream) -> Heads:
    config = part.config
    count = config.heads if name == "query" else config.key_heads
    y = part.linear(name, x, {"heads": count * config.head_size, "width": config.width})
    y = y.reshape(*x.shape[:2], count, config.head_size).swapaxes(1, 2)
    return part.norm(f"{name}_norm", y) if config.qk_norm and name != "value" else y


def _joined(part: Part, heads: Heads) -> Stream:
    y = heads.swapaxes(1, 2).reshape(len(heads), heads.shape[2], -1)
    return part.linear("output", y, {"width": part.config.width, "heads": y.shape[2]}, gain=0)
