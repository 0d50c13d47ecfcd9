"""One Transformer block. Every branch ends in a zero matrix, so a new block adds nothing."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array

from quillax.common import plugins
from quillax.config import ModelConfig
from quillax.config.layers import LayerSpec
from quillax.model import speedrun
from quillax.model.kernels import Mask
from quillax.model.layers import HiddenStates, Part
from quillax.model.mixers import Context, Mixer, State
from quillax.model.mlp import MLP
from quillax.model.positions import Rotate

__all__ = ["MLP", "Block", "initial_state", "mixer_class", "mixer_flops"]


class Block(Part):
    """x += mixer(norm(x)), then x += mlp(norm(x)). Post-norm moves each norm after its sum."""

    spec: LayerSpec = LayerSpec()

    @nn.compact
    def __call__(
        self,
        x: HiddenStates,
        mask: Mask,
        rotate: Rotate,
        cache: State | None = None,
        dropout_keys: Array | None = None,
        **inputs: Any,
    ) -> tuple[HiddenStates, State | None]:
        context = Context(mask, rotate, is_cached=cache is not None, **inputs)
        x, cache = self.mix(x, context, cache, dropout_keys)
        return self.feed_forward(x, context, dropout_keys), cache

    @nn.nowrap
    def mix(
        self, x: HiddenStates, context: Context, state: State | None, dropout_keys: Array | None
    ) -> tuple[HiddenStates, State | None]:
        name = self.spec.mixer_name
        mixer = mixer_class(self.config, self.spec)(self.config, self.kernels, name=name)
        y, state = mixer(self.pre_norm(name, x), context, state)
        return self.post_norm(name, x + self.dropout(y, dropout_keys, site=0)), state

    @nn.nowrap
    def feed_forward(
        self, x: HiddenStates, context: Context, dropout_keys: Array | None
    ) -> HiddenStates:
        mlp_class = plugins.imported_class(self.spec.feed_forward, Part)
        mlp = mlp_class(self.config, self.kernels, name="mlp")
        y = mlp(self.pre_norm("mlp", x), context)
        return self.post_norm("mlp", x + self.dropout(y, dropout_keys, site=1))

    @nn.nowrap
    def pre_norm(self, branch: str, x: HiddenStates) -> HiddenStates:
        return self.norm(f"{branch}_norm", x) if self.config.norm_place == "pre" else x

    @nn.nowrap
    def post_norm(self, branch: str, x: HiddenStates) -> HiddenStates:
        return self.norm(f"{branch}_norm", x) if self.config.norm_place == "post" else x


def mixer_class(config: ModelConfig, spec: LayerSpec) -> type[Mixer]:
    if spec.is_attention and speedrun.changes_attention(config):
        return speedrun.SpeedrunAttention
    return plugins.imported_class(spec.mixer, Mixer)


def initial_state(
    config: ModelConfig, spec: LayerSpec, batch: int, slots: int, dtype: str
) -> State | None:
    return _block_or_mixer("init_state", config, spec).init_state(batch, slots, dtype)


def mixer_flops(config: ModelConfig, spec: LayerSpec, length: int) -> float:
    return _block_or_mixer("flops_per_token", config, spec).flops_per_token(length, spec.window)


def _block_or_mixer(method: str, config: ModelConfig, spec: LayerSpec) -> Any:
    """The plug-in block if it defines `method`, and otherwise the layer's mixer."""
    if config.block and hasattr(block := plugins.imported(config.block), method):
        return block(config, parent=None)
    return mixer_class(config, spec)(config, parent=None)
