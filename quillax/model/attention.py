"""Self-attention for a plug-in block. The mixer itself is in mixers/attention.py."""

from quillax.model.kernels import Mask
from quillax.model.kv_cache import KVCache
from quillax.model.layers import HiddenStates
from quillax.model.mixers import Context
from quillax.model.positions import Rotate
from quillax.model.speedrun import SpeedrunAttention


class Attention(SpeedrunAttention):
    """The model's self-attention, called with `mask` and `rotate` in place of a `Context`."""

    def __call__(  # type: ignore[override]
        self, x: HiddenStates, mask: Mask, rotate: Rotate, cache: KVCache | None
    ) -> tuple[HiddenStates, KVCache | None]:
        return super().__call__(x, Context(mask, rotate, is_cached=cache is not None), cache)
