"""A folder that stock `transformers` loads."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from quillax.common.files import as_path
from quillax.common.hub import (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
)
from quillax.common.records import write_record
from quillax.config import ModelConfig, Precision
from quillax.errors import InputError
from quillax.interop.config_json import exported_config
from quillax.interop.exported_tokenizer import chat_templates, definition, token_names
from quillax.interop.exported_weights import exported_weights
from quillax.interop.families import FAMILIES, family_of
from quillax.interop.generation_config import exported_generation
from quillax.interop.names import LLAMA
from quillax.interop.stored import StoredModel
from quillax.tokenizers.imported_tokenizer import ImportedTokenizer, hub_metadata
from quillax.tokenizers.tokenizer import Tokenizer

SHARD_BYTES = 2**31


def written_config(config: ModelConfig, tokenizer: Tokenizer | None) -> ModelConfig:
    """The settings to write. They compute what `config` does.

    transformers 5 gives any qwen2 model Qwen's tokenizer rules, which split numbers into digits.
    So one whose vocabulary is ours, and has longer numbers, is written as a Llama.
    """
    is_qwen2 = family_of(config).model_type == "qwen2"
    if not is_qwen2 or tokenizer is None or isinstance(tokenizer, ImportedTokenizer):
        return config
    if not any(len(token) > 1 and token.strip().isdigit() for token in tokenizer.tokens):
        return config
    if FAMILIES["llama"].unsupported(as_llama := replace(config, bias="attention")):
        raise InputError(
            "Only qwen2 has these settings, and transformers would tokenize its numbers in another "
            "way than this vocabulary does."
        )
    return as_llama


def write(stored: StoredModel, folder: Path, precision: Precision) -> None:
    tokenizer = stored.tokenizer
    config = written_config(stored.config.model, tokenizer)
    names, stops, extras = token_names(tokenizer), tokenizer.stop_ids, hub_metadata(tokenizer)
    generation = exported_generation(tokenizer)
    records: dict[str, Any] = {
        CONFIG_FILE: exported_config(config, stored.model().vocab_size)
        # Given a pad_token_id, transformers would stop training that token's embedding.
        | {"bos_token_id": generation["bos_token_id"], "eos_token_id": stops[0]}
        | {"dtype": precision, "torch_dtype": precision},
        GENERATION_FILE: generation,
        TOKENIZER_FILE: definition(tokenizer),
        TOKENIZER_CONFIG_FILE: extras.settings
        | names
        | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": config.context,
            "clean_up_tokenization_spaces": False,
            "add_bos_token": bool(tokenizer.usage.start_ids),
            "add_eos_token": bool(extras.end_ids),
            "chat_template": chat_templates(tokenizer),
        },
    }
    weights = exported_weights(stored, family_of(config).weights)
    if config.has_bias("output") and not stored.config.model.has_bias("output"):
        added = (LLAMA.of("blocks.attention.output_bias", n) for n in range(config.layers))
        weights = itertools.chain(weights, ((name, np.zeros(config.width)) for name in added))
    folder.mkdir()
    weight_map: dict[str, str] = {}
    total = 0
    converted = ((name, value.astype(jnp.dtype(precision))) for name, value in weights)
    for number, shard in enumerate(_shards(converted)):
        file = f"model-{number + 1:05}.safetensors"
        try:
            safetensors.numpy.save_file(shard, folder / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # It is created private.
        weight_map |= dict.fromkeys(shard, file)
        total += sum(value.nbytes for value in shard.values())
    if number > 0:  # There are several shards.
        records[INDEX_FILE] = {"metadata": {"total_size": total}, "weight_map": weight_map}
    else:
        (folder / file).rename(folder / WEIGHTS_FILE)
    for name, record in records.items():
        write_record(as_path(folder / name), record)


def _shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, value in tensors:
        if shard and sum(each.nbytes for each in shard.values()) + value.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = value
    yield shard
