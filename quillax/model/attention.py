"""Self-attention. The formula itself is `reference` in kernels/attention.py."""

import flax.linen as nn

from quillax.model.cache import LayerCache
from quillax.model.kernels import Mask
from quillax.model.layers import Part, Stream
from quillax.model.positions import Heads, Rotate


class Attention(Part):
    @nn.compact
    def __call__(
        self, x: Stream, mask: Mask, rotate: Rotate, cache: LayerCache | None
    ) -> tuple[Stream, LayerCache | None]:
        config = self.config

        def project(name: str, heads: int) -> Heads:
            y = self.linear(name, x, {"heads": heads * config.head_size, "width": config.width})
            return y.reshape(*x.shape[:2], heads, config.head_size).swapaxes(1, 2)

        q = project("query", config.heads)
        k = project("key", config.key_heads)
        v = project("value", config.key_heads)
        if config.qk_norm:
            q, k = self.norm("query_norm", q), self.norm("key_norm", k)
        q, k = rotate(q), rotate(k)
        if cache is not None:
            k, v = cache = cache.written(k, v, mask.query_positions)

        y = self.kernels.attention(q, k, v, mask, config.window, cached=cache is not None)
        y = y.swapaxes(1, 2).reshape(*x.shape[:2], -1)
        return self.linear("output", y, {"width": config.width, "heads": y.shape[2]}, 0), cache
