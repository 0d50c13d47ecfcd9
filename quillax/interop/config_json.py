"""A model's settings as transformers' config.json, both ways."""

import math
from dataclasses import replace
from typing import Any

import msgspec

from quillax.config import ModelConfig
from quillax.config.settings import Natural, Positive, Size
from quillax.errors import InputError, suggest
from quillax.interop import names
from quillax.interop.families import FAMILIES, Family, Json, family_of

# The only values of these keys that our block computes. An absent key has the first.
_IMPLEMENTED: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "quantization_config": [],
    "pruned_heads": [{}],
    "is_causal": [True],
    "attention_chunk_size": [],
    "per_layer_config": [{}],
    "configuration_files": [[]],
}
# GPT-2 also answers to the other families' names, which then outrank its own.
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_ROPE_BASE = 10_000.0
_LAYER_TYPES = {"full_attention", "sliding_attention"}


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Size | None = None


class _Options(msgspec.Struct):
    """Version 4 of transformers writes `rope_theta` and `rope_scaling`, and 5 `rope_parameters`."""

    intermediate_size: Size | None = None
    n_inner: Size | None = None
    rope_theta: Positive | None = None
    rope_scaling: Json | None = None
    rope_parameters: Json | None = None
    original_max_position_embeddings: Size | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: Natural = 28
    layer_types: list[str] | None = None


def imported_config(given: Json) -> tuple[Family, ModelConfig]:
    if (kind := str(given.get("model_type"))) not in FAMILIES:
        raise InputError(f"model_type {kind:.60} is not implemented. {suggest('', FAMILIES)}")
    family = FAMILIES[kind]
    given = family.defaults | given
    if family.weights is names.GPT2:
        given |= {own: given[alias] for alias, own in _GPT2_ALIASES.items() if alias in given}
    for key, values in _IMPLEMENTED.items():
        if given.get(key) is not None and given[key] not in values:
            raise _unimplemented(key, given[key])
    settings: Json = {ours: given.get(theirs) for ours, theirs in family.keys.items()}
    for ours in settings.keys() - {"kv_heads", "head_dim"}:
        if settings[ours] is None:
            raise InputError(f"{family.keys[ours]} is missing.")
    usual = {key: values[0] for key, values in family.settings.items()}
    config = ModelConfig(**usual, **settings, embedding_norm=False)

    options = msgspec.convert(given, _Options)
    if family.weights is names.GPT2:
        return family, replace(
            config, mlp_ratio=(options.n_inner or 4 * config.width) / config.width
        )
    if not options.intermediate_size:
        raise InputError("intermediate_size is missing.")
    return family, replace(
        config,
        mlp_ratio=options.intermediate_size / config.width,
        bias=_bias(family, options),
        window=_window(family, options, config),
        **_rope(options, config),
    )


def _bias(family: Family, options: _Options) -> Any:
    possible = family.settings["bias"]
    if "all" in possible and options.mlp_bias:
        if not options.attention_bias:
            raise _unimplemented("mlp_bias", "without attention_bias")
        return "all"
    return "attention" if "attention" in possible and options.attention_bias else possible[0]


def _window(family: Family, options: _Options, config: ModelConfig) -> int | None:
    is_qwen = family.model_type.startswith("qwen")
    if unknown := set(options.layer_types or []) - _LAYER_TYPES:
        raise _unimplemented("layer_types", min(unknown))
    if not family.has_window or not options.sliding_window:
        return None
    if is_qwen and not options.use_sliding_window:
        return None
    windowed = {kind == "sliding_attention" for kind in options.layer_types or []}
    if not windowed:
        # Qwen has full attention in the layers before this one.
        first = options.max_window_layers if is_qwen else 0
        windowed = {first == 0, first < config.layers}
    if len(windowed) > 1:
        raise _unimplemented("layer_types", "with a sliding_window in only some layers")
    return options.sliding_window if windowed.pop() else None


def _rope(options: _Options, config: ModelConfig) -> Json:
    given = options.rope_scaling or options.rope_parameters or {}
    if given.keys() & _LAYER_TYPES:
        raise _unimplemented("rope_parameters", "for each kind of layer")
    rope = msgspec.convert(given, _Rope)
    settings: Json = {"rope_base": rope.rope_theta or options.rope_theta or _ROPE_BASE}
    newer = (options.rope_parameters or {}).get("rope_theta", _ROPE_BASE)
    if not (rope.rope_theta or options.rope_theta) and newer != _ROPE_BASE:
        raise InputError(
            "rope_scaling replaces rope_parameters in transformers, which then loses its "
            "rope_theta. Move the scaling into rope_parameters."
        )
    if rope.partial_rotary_factor not in (None, 1):
        raise _unimplemented("partial_rotary_factor", rope.partial_rotary_factor)
    if (kind := rope.rope_type or rope.type) == "default":
        return settings
    if kind not in ("linear", "llama3"):
        raise _unimplemented("rope_scaling's rope_type", kind)
    factors = [rope.high_freq_factor, rope.low_freq_factor] if kind == "llama3" else []
    if not (rope.factor and all(factors)):
        raise InputError(f"RoPE scaling of type {kind} lacks one of its factors.")
    original = (
        options.original_max_position_embeddings
        or rope.original_max_position_embeddings
        or config.context
    )
    bands = [original / each for each in factors if each]
    return settings | {"rope_factor": rope.factor, "rope_bands": bands}


def _unimplemented(key: str, value: Any) -> InputError:
    return InputError(f"{key} {value!s:.80} is not implemented.")


def exported_config(config: ModelConfig, vocab_size: int) -> Json:
    """What both versions 4 and 5 of transformers read as this model."""
    family = family_of(config)
    full = replace(
        config,
        kv_heads=config.resolved_kv_heads,
        head_dim=config.resolved_head_dim,
        vocab_size=vocab_size,
    )
    result = {"model_type": family.model_type, "architectures": [family.architecture]}
    result |= {theirs: getattr(full, ours) for ours, theirs in family.keys.items()}
    common: Json = result | {family.hidden_key: config.hidden_width}
    if family.weights is names.GPT2:
        dropout = {"resid_pdrop": config.dropout, "embd_pdrop": config.dropout, "attn_pdrop": 0.0}
        return common | dropout | {"activation_function": "gelu_new"}

    scaling: Json | None = None
    if config.rope_factor != 1:
        scaling = {"rope_type": "linear", "factor": config.rope_factor}
        if config.rope_bands:
            shortest, longest = config.rope_bands
            original = math.ceil(longest)
            scaling |= {
                "rope_type": "llama3",
                "original_max_position_embeddings": original,
                "low_freq_factor": original / longest,
                "high_freq_factor": original / shortest,
            }
    base = {"rope_theta": config.rope_base}
    common |= base | {
        "hidden_act": "silu",
        "attention_bias": config.bias in ("attention", "all"),
        "mlp_bias": config.bias == "all",
        # Version 5 takes this in place of `rope_parameters`, if it is there.
        "rope_scaling": scaling,
        "rope_parameters": (scaling or {"rope_type": "default"}) | base,
    }
    if family.has_window:
        common["sliding_window"] = config.window
    if family.model_type.startswith("qwen"):
        common |= {"use_sliding_window": bool(config.window), "max_window_layers": 0}
    return common
