"""A model's weights under another format's names, one tensor at a time."""

from collections.abc import Iterator

import numpy as np
from flax.traverse_util import flatten_dict

from quillax import sharding
from quillax.interop.names import Names
from quillax.interop.stored import StoredModel
from quillax.model.kernels.norm import unit_rms


def exported_weights(stored: StoredModel, names: Names) -> Iterator[tuple[str, np.ndarray]]:
    """In float32, without the vocabulary's padding, and with the embedding norm folded in."""
    model, pieces = stored.model(), stored.pieces(sharding.make_mesh())
    outer = flatten_dict(next(pieces), sep=".")
    for table in {"embedding", "head"} & outer.keys():
        outer[table] = outer[table][: model.vocab_size]
    if model.config.normalises_embeddings:
        outer["embedding"] = unit_rms(outer["embedding"], model.config.norm_epsilon)
    for name, value in outer.items():
        yield names.of(name), np.asarray(value).astype(np.float32)

    for layer, block in enumerate(pieces):
        weights = flatten_dict({"blocks": block}, sep=".")
        parts: dict[str, list[np.ndarray]] = {}
        for name in sorted(weights, key=lambda name: names.qkv_index(name) or 0):
            parts.setdefault(names.of(name, layer), []).append(np.asarray(weights[name]))
        for name, fused in parts.items():
            value = np.concatenate(fused).astype(np.float32)
            yield name, np.ascontiguousarray(value.T if names.transposed else value)
