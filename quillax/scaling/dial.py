"""The models that `model.size` gives, and their costs, worked out without JAX."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from quillax.config import ModelConfig
from quillax.config.sizes import LADDER, shape_for
from quillax.errors import InputError


class SizeCost(NamedTuple):
    width: int
    parameters: int
    """Those in matmuls."""
    flops_per_token: int


def matmul_parameters(model: ModelConfig, tokenizer_size: int) -> int:
    """The weights of the stock blocks' matrices, and of the head."""
    attention = 2 * (model.heads + model.resolved_kv_heads) * model.resolved_head_dim * model.width
    mlp = (3 if model.mlp == "swiglu" else 2) * model.hidden_width * model.width
    # An encoder-decoder has two stacks, and cross-attention in one.
    layer = 3 * attention + 2 * mlp if model.has_source else attention + mlp
    mask_tokens = 0 if model.is_causal else 1
    return model.layers * layer + (model.vocab_size or tokenizer_size + mask_tokens) * model.width


def dialled_sizes(
    models: Sequence[ModelConfig], tokenizer_size: int, length: int
) -> list[SizeCost]:
    """Each size, with the settings that these models share, if they follow the dial."""
    if any(model.width % 8 for model in models):
        return []
    fixed = {}
    for key in ("layers", "heads", "head_dim", "kv_heads", "mlp_ratio"):
        values = [_setting(model, key) for model in models]
        if values == [shape_for(model.width)[key] for model in models]:
            continue
        given = {getattr(model, key) for model in models}
        if key == "layers" or len(given) > 1:
            return []
        fixed[key] = given.pop()

    sizes = []
    for width in sorted({*LADDER, *(model.width for model in models)}):
        with contextlib.suppress(InputError):  # A fixed count of heads does not suit every width.
            model = dataclasses.replace(models[0], **shape_for(width) | fixed)
            parameters = matmul_parameters(model, tokenizer_size)
            sizes.append(
                SizeCost(width, parameters, 6 * parameters + model.attention_flops(length))
            )
    return sizes


def _setting(model: ModelConfig, key: str) -> Any:
    """As the dial would give it. A run's record has the default `kv_heads` written out."""
    return (
        None
        if key == "kv_heads" and model.resolved_kv_heads == model.heads
        else getattr(model, key)
    )
