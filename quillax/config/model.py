"""The settings of a model."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal

from quillax.common.plugins import is_import_path
from quillax.config.layers import MIXERS, MLP, LayerSpec
from quillax.config.settings import (
    Natural,
    Positive,
    ProperFraction,
    Settings,
    Size,
    setting,
)
from quillax.errors import InputError, suggest

Architecture = Literal["decoder", "encoder", "encoder-decoder"]
PositionScheme = Literal["rope", "alibi", "sinusoidal", "learned", "relative", "none"]


@dataclass(frozen=True)
class ModelConfig(Settings):
    """The model's shape. The defaults are the Qwen3 architecture."""

    PREFIX = "model."

    architecture: Architecture = setting(
        "decoder", "Predict the next token, masked tokens, or a target from its source."
    )
    layers: Size = setting(4, "Transformer blocks. An encoder-decoder has this many of each.")
    width: Size = setting(256, "Size of the residual stream.")
    heads: Size = setting(4, "Query heads.")
    head_dim: Size | None = setting(None, "Size of each head. By default width / heads.")
    kv_heads: Size | None = setting(None, "Key and value heads. By default, one per query head.")
    context: Size = setting(256, "Longest sequence, in tokens.")
    window: Size | None = setting(None, "Tokens that each attends to, itself included, if not all.")
    global_every: Size | None = setting(None, "Every so many layers, one has no window.")
    mlp: Literal["swiglu", "gelu", "relu", "relu2"] = setting("swiglu", "Kind of MLP.")
    mlp_ratio: Positive | None = setting(
        None, "The MLP's hidden size over the width. By default 4, or about 8/3 for SwiGLU."
    )
    norm: Literal["rms", "layer"] = setting("rms", "RMSNorm or LayerNorm.")
    norm_place: Literal["pre", "post"] = setting(
        "pre", "Normalise each branch's input, or the sum after it."
    )
    norm_epsilon: Positive = setting(1e-6, "Added to the variance in every norm.")
    qk_norm: bool = setting(True, "Normalise each head's queries and keys.")
    embedding_norm: bool = setting(True, "Normalise embeddings, unless they are tied.")
    key_shift: bool = setting(
        False, "Take half of each key from the token before. Such a model cannot be exported."
    )
    value_embeddings: bool = setting(
        False, "A second table of embeddings for every layer's values. It cannot be exported."
    )
    bigrams: Size | None = setting(
        None, "Rows in a hashed table of embeddings for pairs of tokens. It cannot be exported."
    )
    matches: bool = setting(
        False,
        "Embed the token that followed the current n-gram last time. It cannot be exported.",
    )
    attention_gate: bool = setting(
        False, "Gated attention: each token scales each head's output. It cannot be exported."
    )
    bias: Literal["none", "qkv", "attention", "all"] = setting(
        "none", "Which of the blocks' linear layers have a bias."
    )
    positions: PositionScheme = setting("rope", "The positional encoding.")
    relative_distance: Size = setting(16, "Relative positions clip distances to this.")
    rope_base: Positive = setting(10_000.0, "Base of RoPE's wavelengths.")
    rope_factor: Positive = setting(1.0, "Stretches RoPE's wavelengths, to extend a context.")
    rope_bands: tuple[Positive, ...] = setting(
        (),
        "Two wavelengths, as in Llama 3: those below the first are not stretched, and those above "
        "the second are in full. By default all are.",
    )
    tie_embeddings: bool = setting(False, "Use the embedding matrix as the output head.")
    vocab_size: Size | None = setting(None, "Token ids in the model. By default, the tokenizer's.")
    dropout: ProperFraction = setting(0.0, "Dropout on the embeddings and each residual branch.")
    block: str | None = setting(None, "A block of your own, as my_package:Block.")
    lora_rank: Natural = setting(0, "Train only adapters of this rank on the blocks' matrices.")
    lora_alpha: Positive = setting(32.0, "An adapter's output is scaled by this over its rank.")
    pattern: tuple[str, ...] = setting(
        (),
        f"Token mixers, repeated through the layers: {', '.join(MIXERS)}, or one of your own as "
        "my_package:Mixer. By default all are attention.",
    )
    convolution_size: Size = setting(3, "Tokens that a convolution reads, the latest included.")
    feed_forward: str | None = setting(None, "Your own part for the MLP, as my_package:Experts.")

    @property
    def resolved_head_dim(self) -> int:
        """The setting, or its default where it was left open."""
        return self.head_dim or self.width // self.heads

    @property
    def has_source(self) -> bool:
        """Whether an encoder reads a source sequence, which the decoder attends to."""
        return self.architecture == "encoder-decoder"

    @property
    def is_causal(self) -> bool:
        return self.architecture != "encoder"

    @property
    def reads_earlier_ids(self) -> bool:
        """Whether a token's embedding also depends on the tokens before it."""
        return bool(self.bigrams or self.matches)

    @property
    def has_absolute_positions(self) -> bool:
        return self.positions in ("learned", "sinusoidal")

    @property
    def has_ring_buffer(self) -> bool:
        """Whether it can generate without limit, since no layer needs more than recent tokens."""
        is_windowed = all(spec.window for spec in self.layer_specs)
        is_unbounded = self.architecture == "decoder" and not self.has_absolute_positions
        return is_windowed and is_unbounded and (self.window or 0) <= self.context

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """The parts of each layer, from the first to the last."""
        kinds = self.pattern or ["window" if self.window else "attention"]
        if self.global_every:
            kinds = ["window"] * (self.global_every - 1) + ["attention"]
        specs = [
            LayerSpec(kind, self.window if kind == "window" else None, self.feed_forward or MLP)
            for kind in kinds[: self.layers]
        ]
        return tuple(itertools.islice(itertools.cycle(specs), self.layers))

    @property
    def period(self) -> int:
        """After how many layers their specs repeat."""
        return min(self.layers, len(self.pattern) or self.global_every or 1)

    @property
    def plugins(self) -> tuple[str, ...]:
        """The import paths of the parts that come from other packages."""
        named = self.block, *self.pattern, self.feed_forward
        return tuple(dict.fromkeys(name for name in named if name and is_import_path(name)))

    @property
    def has_stock_layers(self) -> bool:
        """Whether every layer is attention and the MLP."""
        return not self.plugins and all(spec.is_attention for spec in self.layer_specs)

    @property
    def encoder(self) -> "ModelConfig":
        """The settings of an encoder-decoder's encoder."""
        return replace(self, architecture="encoder")

    def attention_flops(self, length: int) -> int:
        """For each token in rows of this length, forward and backward, in all attention layers."""
        stacks = [self, self.encoder] if self.has_source else [self]
        windows = [spec.window for spec in self.layer_specs if spec.is_attention]
        own = sum(each.self_attention_flops(length, w) for each in stacks for w in windows)
        return round(own + self.cross_attention_flops(length))

    def self_attention_flops(self, length: int, window: int | None) -> float:
        """For each token in one layer. Masked keys do not count."""
        reach = min(length, window or length)
        # The keys on one side of a query, on average: half the row, if there is no window.
        one_side = reach * (1 - reach / (2 * length))
        return self._flops_per_key * (one_side if self.is_causal else 2 * one_side)

    def cross_attention_flops(self, length: int) -> int:
        """For each token in all layers, with a source of this length."""
        return self._flops_per_key * length * self.layers if self.has_source else 0

    @property
    def _flops_per_key(self) -> int:
        """Two matmuls, for the scores and the values, at 6 FLOPs a channel each."""
        return 12 * self.heads * self.resolved_head_dim

    def require(self, what: str, *architectures: Architecture) -> None:
        if self.architecture not in architectures:
            raise InputError(
                f"{what} needs model.architecture {' or '.join(architectures)}, but this model "
                f"has {self.architecture}."
            )

    @property
    def normalises_embeddings(self) -> bool:
        return self.embedding_norm and not self.tie_embeddings

    def has_bias(self, layer: str) -> bool:
        inputs = ("query", "key", "value")
        biased = {"none": (), "qkv": inputs, "attention": (*inputs, "output")}
        return self.bias == "all" or layer in biased[self.bias]

    @property
    def resolved_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def hidden_width(self) -> int:
        """The MLP's hidden size."""
        if self.mlp_ratio:
            return max(1, round(self.mlp_ratio * self.width))
        if self.mlp != "swiglu":
            return 4 * self.width
        # SwiGLU has three matrices, not two, so 8/3 keeps the parameter count.
        return 64 * math.ceil(8 * self.width / (3 * 64))

    def validate(self) -> None:
        if self.width % self.heads and not self.head_dim:
            raise InputError(
                f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})."
            )
        if self.heads % self.resolved_kv_heads:
            raise InputError(
                f"model.heads ({self.heads}) must be a multiple of "
                f"model.kv-heads ({self.kv_heads})."
            )
        if self.positions == "rope" and self.resolved_head_dim % 2:
            raise InputError(
                f"RoPE needs an even head size, but model.width ({self.width}) / "
                f"model.heads ({self.heads}), or model.head-dim, is {self.resolved_head_dim}."
            )
        if self.global_every and not self.window:
            raise InputError("model.global-every mixes layers with a window. Give model.window.")
        if (bands := self.rope_bands) and (len(bands) != 2 or bands[0] >= bands[1]):
            raise InputError("model.rope-bands takes two wavelengths, the shorter one first.")
        self._validate_parts()
        if self.reads_earlier_ids:
            self.require("model.bigrams" if self.bigrams else "model.matches", "decoder")
        if self.lora_rank > self.width:
            raise InputError(
                f"model.lora-rank ({self.lora_rank:,}) cannot exceed the width ({self.width:,})."
            )

    def _validate_parts(self) -> None:
        for key, path in ("block", self.block), ("feed-forward", self.feed_forward):
            if path is not None and not is_import_path(path):
                example = "Block" if key == "block" else "Experts"
                raise InputError(f"model.{key} cannot be {path!r:.80}. Write my_package:{example}.")
        for kind in self.pattern:
            if kind not in MIXERS and not is_import_path(kind):
                raise InputError(
                    f"model.pattern cannot have {kind!r:.80}. {suggest(kind, MIXERS)} A mixer of "
                    "your own is my_package:Mixer."
                )
        if self.pattern and self.global_every:
            raise InputError("Give model.pattern or model.global-every, not both.")
        if "window" in self.pattern and not self.window:
            raise InputError("model.pattern has window layers. Give their size as model.window.")
        if self.pattern and self.window and "window" not in self.pattern:
            raise InputError("model.window is for window layers, and model.pattern has none.")
        if len(self.pattern) > self.layers:
            raise InputError(
                f"model.pattern has {len(self.pattern)} mixers, but model.layers is {self.layers}."
            )
        others = [kind for kind in self.pattern if not LayerSpec(kind).is_attention]
        if others:
            self.require(f"model.pattern {others[0]}", "decoder")
        for key, is_set in {
            "model.value-embeddings": self.value_embeddings,
            "model.feed-forward": self.feed_forward,
            "A model.pattern with other mixers than attention": others,
        }.items():
            if self.block and is_set:
                raise InputError(f"{key} is for the stock block, not for model.block.")
