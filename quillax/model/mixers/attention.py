"""Grouped-query self-attention. The einsums are in `attention_weights`, in kernels/attention.py."""

import flax.linen as nn
from jaxtyping import Array

from quillax.model.kernels import Mask
from quillax.model.kv_cache import KVCache
from quillax.model.layers import HiddenStates, Part
from quillax.model.mixers.base import Context, Mixer
from quillax.model.positions import SCHEMES, Heads


class SelfAttention(Mixer):
    """softmax(q k^T / sqrt(head size) + bias) v, over the keys that the mask allows."""

    @nn.compact
    def __call__(
        self, x: HiddenStates, context: Context, state: KVCache | None
    ) -> tuple[HiddenStates, KVCache | None]:
        q = context.rotate(split_heads(self, "query", x))
        k = context.rotate(split_heads(self, "key", x))
        v = self.values(x, context)
        if state is not None:
            state = state.written(k, v, context.mask.queries.positions)
            k, v = state
        heads = self.attend(x, q, k, v, context.mask, cached=state is not None)
        return merge_heads(self, heads), state

    @nn.nowrap
    def values(self, x: HiddenStates, context: Context) -> Heads:
        return split_heads(self, "value", x)

    @nn.nowrap
    def attend(
        self, x: HiddenStates, q: Heads, k: Heads, v: Heads, mask: Mask, *, cached: bool
    ) -> Heads:
        bias = SCHEMES[self.config.positions](self.config, name="positions").bias(q)
        return self.kernels.attention(q, k, v, mask, bias, cached=cached)

    def init_state(self, batch: int, slots: int, dtype: str) -> KVCache:
        return KVCache.empty(
            batch, self.config.resolved_kv_heads, slots, self.config.resolved_head_dim, dtype
        )

    def flops_per_token(self, length: int, window: int | None) -> float:
        return self.config.self_attention_flops(length, window)


def split_heads(part: Part, name: str, x: HiddenStates) -> Heads:
    """The "query", "key" or "value" projection of `x`, as heads."""
    config = part.config
    count = config.heads if name == "query" else config.resolved_kv_heads
    y = part.linear(name, x, {"heads": count * config.resolved_head_dim, "width": config.width})
    y = y.reshape(*x.shape[:2], count, config.resolved_head_dim).swapaxes(1, 2)
    return part.norm(f"{name}_norm", y) if config.qk_norm and name != "value" else y


def merge_heads(part: Part, heads: Heads) -> Array:
    """The output projection of the heads, laid side by side."""
    batch, _, length, _ = heads.shape
    y = heads.swapaxes(1, 2).reshape(batch, length, -1)
    return part.linear("output", y, {"width": part.config.width, "heads": y.shape[2]}, gain=0)
