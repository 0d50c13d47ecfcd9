"""The families of `transformers` that our block can be."""

from dataclasses import dataclass, field
from typing import Any

from quillax.config import ModelConfig
from quillax.config.settings import settings_of
from quillax.errors import InputError
from quillax.interop import names

Json = dict[str, Any]

_LLAMA_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "context": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "vocab_size": "vocab_size",
}
_GPT2_KEYS = {
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "context": "n_positions",
    "norm_epsilon": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
    "vocab_size": "vocab_size",
}
_LLAMA: Json = {"mlp": ["swiglu"], "norm": ["rms"], "positions": ["rope"], "qk_norm": [False]}
# Settings that every family can have at any value. No other may leave its default, unless the
# family claims it: so a new setting is refused until someone writes its export.
_IN_EVERY_FAMILY = {
    "mlp_ratio",
    "embedding_norm",  # Folded into the table.
    "dropout",  # Only for training.
    "lora_rank",  # Merged into the matrices.
    "lora_alpha",
    # These act only through `positions` or `pattern`, which are checked.
    "rope_base",
    "rope_factor",
    "rope_bands",
    "relative_distance",
    "convolution_size",
}
_COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_QWEN_DEFAULTS = _COMMON_DEFAULTS | {"num_key_value_heads": 32, "max_position_embeddings": 32_768}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    settings: dict[str, list[Any]]
    """The values that it can have. The first is the usual one."""
    defaults: Json
    """What transformers assumes for a key that is absent."""
    keys: dict[str, str] = field(default_factory=_LLAMA_KEYS.copy)
    hidden_key: str = "intermediate_size"
    weights: names.Names = names.LLAMA
    has_window: bool = False

    def unsupported(self, config: ModelConfig) -> list[str]:
        """The settings that this family cannot express, as they are typed."""
        claimed = {*_IN_EVERY_FAMILY, *self.keys, *self._implied_by(config)}
        unclaimed = [each for each in settings_of(ModelConfig) if each.name not in claimed]
        allowed = {each.name: [each.default] for each in unclaimed} | self.settings
        wrong = [key for key, values in allowed.items() if getattr(config, key) not in values]
        if self.model_type == "llama" and config.width % config.heads:
            wrong.append("heads")
        return [_as_typed(key, getattr(config, key)) for key in wrong]

    def _implied_by(self, config: ModelConfig) -> list[str]:
        """Settings that have no key of their own, but whose values here the family can have."""
        fits = {
            "window": self.has_window,
            "pattern": set(config.pattern) in ({"attention"}, {"window"}),
            "kv_heads": config.resolved_kv_heads == config.heads,
            "head_dim": config.heads * config.resolved_head_dim == config.width,
        }
        return [key for key, does_fit in fits.items() if does_fit]


def _as_typed(key: str, value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, tuple) else value
    return f"model.{key.replace('_', '-')} {text}"


FAMILIES = {
    family.model_type: family
    for family in [
        Family(
            "qwen3",
            "Qwen3ForCausalLM",
            _LLAMA | {"qk_norm": [True], "bias": ["none", "attention"]},
            _QWEN_DEFAULTS | {"head_dim": 128, "sliding_window": 4096},
            has_window=True,
        ),
        Family(
            "llama",
            "LlamaForCausalLM",
            _LLAMA | {"bias": ["none", "attention", "all"]},
            _COMMON_DEFAULTS | {"max_position_embeddings": 2048},
        ),
        Family(
            "mistral",
            "MistralForCausalLM",
            _LLAMA | {"bias": ["none"]},
            _COMMON_DEFAULTS
            | {"num_key_value_heads": 8, "max_position_embeddings": 2**17, "sliding_window": 4096},
            has_window=True,
        ),
        Family(
            "qwen2",
            "Qwen2ForCausalLM",
            _LLAMA | {"bias": ["qkv"]},
            _QWEN_DEFAULTS | {"sliding_window": 4096},
            has_window=True,
        ),
        Family(
            "gpt2",
            "GPT2LMHeadModel",
            {
                "mlp": ["gelu"],
                "norm": ["layer"],
                "positions": ["learned"],
                "qk_norm": [False],
                "bias": ["all"],
            },
            {"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
            _GPT2_KEYS,
            "n_inner",
            names.GPT2,
        ),
    ]
}


def family_of(config: ModelConfig) -> Family:
    """The family that computes what these settings do."""
    nearest = min(FAMILIES.values(), key=lambda family: len(family.unsupported(config)))
    if unsupported := nearest.unsupported(config):
        raise InputError(
            f"No stock architecture has these settings. The nearest, {nearest.model_type}, "
            f"cannot have {', '.join(unsupported)}."
        )
    return nearest
