"""The families of `transformers` that our block can be."""

from dataclasses import dataclass, field
from typing import Any

from quillax.config import ModelConfig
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
_STOCK = (
    "architecture",
    "block",
    "global_every",
    "norm_place",
    "key_shift",
    "value_embeddings",
    "bigrams",
    "matches",
    "attention_gate",
)
_ALWAYS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_QWEN = _ALWAYS | {"num_key_value_heads": 32, "max_position_embeddings": 32_768}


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

    def misfits(self, config: ModelConfig) -> list[str]:
        """The settings that this family cannot express."""
        wrong = [key for key, values in self.settings.items() if getattr(config, key) not in values]
        wrong += [key for key in _STOCK if getattr(config, key) != getattr(ModelConfig, key)]
        wrong += ["window"] * bool(config.window and not self.has_window)
        if "kv_heads" not in self.keys:
            wrong += ["kv_heads"] * (config.key_heads != config.heads)
            wrong += ["head_dim"] * (config.heads * config.head_size != config.width)
        elif self.model_type == "llama" and config.width % config.heads:
            wrong += ["heads"]
        return [f"model.{key.replace('_', '-')} {getattr(config, key)}" for key in wrong]


FAMILIES = {
    family.model_type: family
    for family in [
        Family(
            "qwen3",
            "Qwen3ForCausalLM",
            _LLAMA | {"qk_norm": [True], "bias": ["none", "attention"]},
            _QWEN | {"head_dim": 128, "sliding_window": 4096},
            has_window=True,
        ),
        Family(
            "llama",
            "LlamaForCausalLM",
            _LLAMA | {"bias": ["none", "attention", "all"]},
            _ALWAYS | {"max_position_embeddings": 2048},
        ),
        Family(
            "mistral",
            "MistralForCausalLM",
            _LLAMA | {"bias": ["none"]},
            _ALWAYS
            | {"num_key_value_heads": 8, "max_position_embeddings": 2**17, "sliding_window": 4096},
            has_window=True,
        ),
        Family(
            "qwen2",
            "Qwen2ForCausalLM",
            _LLAMA | {"bias": ["qkv"]},
            _QWEN | {"sliding_window": 4096},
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
    nearest = min(FAMILIES.values(), key=lambda family: len(family.misfits(config)))
    if misfits := nearest.misfits(config):
        raise InputError(
            f"No stock architecture has these settings. The nearest, {nearest.model_type}, "
            f"cannot have {', '.join(misfits)}."
        )
    return nearest
