"""A file that stock llama.cpp runs."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from quillax.config import InferencePrecision, ModelConfig
from quillax.errors import InputError, missing_extra
from quillax.interop import names
from quillax.interop.exported_tokenizer import chat_templates, definition, token_names
from quillax.interop.exported_weights import exported_weights
from quillax.interop.families import family_of
from quillax.interop.generation_config import exported_generation, sampling_defaults
from quillax.interop.stored import StoredModel
from quillax.model.positions import rope_scaling
from quillax.tokenizers.imported_tokenizer import hub_metadata
from quillax.tokenizers.tokenizer import Tokenizer

# llama.cpp takes a pre-tokenizer by name. The keys are CRC-32s of `_split_patterns`.
_PRE_TOKENIZERS = {
    0xEB25647B: "llama-bpe",
    0x7865CB4F: "gpt-2",
    0xD37304B3: "smollm",
    0x299D627E: "qwen2",
    0x8E7B5326: "gpt-2",
    0xA9203A72: "llama-bpe",
    0xE23E3236: "gpt-4o",
}
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_TENSOR_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}


def architecture(config: ModelConfig) -> str:
    """llama.cpp's name for the model."""
    family = family_of(config).model_type
    for setting, is_lost in {
        "model.window": config.window and config.window < config.context,
        "model.rope-bands": config.rope_bands and family.startswith("qwen"),
        "model.bias": config.bias != "none" and family == "qwen3",
        "model.head-dim": config.heads * config.resolved_head_dim != config.width
        and family == "qwen2",
    }.items():
        if is_lost:
            raise InputError(f"llama.cpp does not implement {setting} for {family} models.")
    return "llama" if family == "mistral" else family


def pre_tokenizer_name(tokenizer: Tokenizer) -> str:
    """llama.cpp's name for how the tokenizer splits text into words."""
    if name := _PRE_TOKENIZERS.get(
        zlib.crc32((tokenizer.pattern or _split_patterns(tokenizer)).encode())
    ):
        return name
    raise InputError(
        f"The way that {tokenizer.name} splits words is not one that we can name to llama.cpp."
    )


def _split_patterns(tokenizer: Tokenizer) -> str:
    whole = definition(tokenizer)["pre_tokenizer"] or {}
    steps = whole.get("pretokenizers", [whole])
    spaced = any(step.get("add_prefix_space") for step in steps)
    patterns = (
        step.get("pattern", {}).get("Regex", step.get("type", ""))
        for step in steps
        if step.get("use_regex", True)
    )
    return "" if spaced else " ".join(patterns)


def write(stored: StoredModel, path: Path, precision: InferencePrecision) -> None:
    try:
        import gguf
    except ImportError:
        raise missing_extra("GGUF", "gguf") from None

    config, kind = stored.config.model, architecture(stored.config.model)
    writer = gguf.GGUFWriter(path, kind, use_temp_file=True)
    wanted = gguf.GGMLQuantizationType[_TENSOR_TYPES[precision]]
    writer.add_file_type(
        gguf.LlamaFileType[("ALL_" if precision == "float32" else "MOSTLY_") + wanted.name]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_settings(writer, config)
    _add_sampling(writer, stored.tokenizer)
    _add_tokenizer(writer, stored.tokenizer, stored.model().vocab_size)

    for name, value in exported_weights(stored, names.GGUF_GPT2 if kind == "gpt2" else names.GGUF):
        if kind == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # There RoPE pairs neighbouring channels, not the two halves of a head.
            halves = value.reshape(-1, 2, config.resolved_head_dim // 2, *value.shape[1:])
            value = halves.swapaxes(1, 2).reshape(value.shape)
        is_matrix = value.ndim == 2 and not name.startswith("position_embd")
        fits = is_matrix and value.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0
        chosen = wanted if fits else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(value, chosen), raw_dtype=chosen)
    if config.rope_bands and config.positions == "rope":
        writer.add_tensor("rope_freqs.weight", (1 / rope_scaling(config)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: Any, config: ModelConfig) -> None:
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.hidden_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.resolved_kv_heads)
    writer.add_key_length(config.resolved_head_dim)
    writer.add_value_length(config.resolved_head_dim)
    if config.positions != "rope":
        writer.add_layer_norm_eps(config.norm_epsilon)
        return
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_rope_dimension_count(config.resolved_head_dim)
    if config.rope_factor != 1 and not config.rope_bands:
        writer.add_string(f"{writer.arch}.rope.scaling.type", "linear")
        writer.add_rope_scaling_factor(config.rope_factor)


def _add_sampling(writer: Any, tokenizer: Tokenizer) -> None:
    defaults = sampling_defaults(hub_metadata(tokenizer).generation)
    for ours, theirs in _SAMPLING_KEYS.items():
        if ours in defaults:
            add = writer.add_int32 if ours == "top_k" else writer.add_float32
            add(f"general.sampling.{theirs}", defaults[ours])


def _add_tokenizer(writer: Any, tokenizer: Tokenizer, vocab_size: int) -> None:
    from gguf import TokenType

    parts = definition(tokenizer)
    entries = {number: (text, TokenType.NORMAL) for text, number in parts["model"]["vocab"].items()}
    for token in parts["added_tokens"]:
        kind = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        entries[token["id"]] = token["content"], kind
    rows = [
        entries.get(number, (f"<|unused_{number}|>", TokenType.UNUSED))
        for number in range(vocab_size)
    ]
    merges = [
        each if isinstance(each, str) else " ".join(each) for each in parts["model"]["merges"]
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_name(tokenizer))
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    # llama.cpp needs at least one merge. UTF-8 never has these two bytes, so it never applies.
    writer.add_token_merges(merges or ["\xff \xfe"])

    usage, named = tokenizer.usage, token_names(tokenizer)
    end = tokenizer.special.get(named.get("eos_token", ""), tokenizer.stop_ids[0])
    writer.add_eos_token_id(end)
    others = [token for token in tokenizer.stop_ids[::-1] if token != end]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    start = (
        usage.start_ids[0] if usage.start_ids else exported_generation(tokenizer)["bos_token_id"]
    )
    writer.add_bos_token_id(start if start in entries else tokenizer.end_of_text)
    writer.add_add_bos_token(bool(usage.start_ids))
    writer.add_add_eos_token(bool(hub_metadata(tokenizer).end_ids))
    if (padding := tokenizer.special.get(named.get("pad_token", ""))) is not None:
        writer.add_pad_token_id(padding)
    if templates := chat_templates(tokenizer):
        writer.add_chat_template(templates)
