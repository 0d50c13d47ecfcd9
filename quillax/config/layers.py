"""A layer as a value: which parts it has. `ModelConfig.layer_specs` lists a model's."""

import re
from dataclasses import dataclass

ATTENTION = "quillax.model.mixers.attention:SelfAttention"
MLP = "quillax.model.mlp:MLP"

# What model.pattern can name. Parts are import paths, so that reading settings needs no JAX.
MIXERS = {
    "attention": ATTENTION,
    "window": ATTENTION,
    "convolution": "quillax.model.mixers.convolution:ShortConvolution",
}


@dataclass(frozen=True)
class LayerSpec:
    """Layers with equal specs run the same code, on weights of the same shapes."""

    kind: str = "attention"
    """The token mixer: a key of `MIXERS`, or an import path."""
    window: int | None = None
    feed_forward: str = MLP

    @property
    def mixer(self) -> str:
        return MIXERS.get(self.kind, self.kind)

    @property
    def is_attention(self) -> bool:
        return self.mixer == ATTENTION

    @property
    def mixer_name(self) -> str:
        """The key of the mixer's weights in a checkpoint. A window does not change those."""
        return "attention" if self.is_attention else re.sub(r"\W", "_", self.kind)
