"""A model's safetensors files, read a shard at a time into our layout."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import safetensors

from quillax import sharding
from quillax.common.files import reading
from quillax.common.hub import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, ModelFiles
from quillax.errors import InputError
from quillax.interop.names import Names
from quillax.model import Transformer
from quillax.model.weights import Weight, map_weights

_TYPES = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16, "F64": jnp.float32}
_ROWS_AT_ONCE = 4096
# Constants that some versions of transformers saved beside the weights.
_BUFFERS = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Config(msgspec.Struct):
    transformers_weights: str | None = None


class WeightFiles:
    """The tensors in a model's files, unread, by their names without a prefix."""

    def __init__(self, files: ModelFiles) -> None:
        self.source = files.name
        self.slices: dict[str, Any] = {}
        remedy = "Only safetensors are read, since a pickle can run code."
        self.paths = [files.require(file, remedy) for file in _file_names(files)]
        for path in self.paths:
            try:
                with reading(path):
                    opened = safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise InputError(f"{path} is damaged or incomplete: {error}") from None
            self.slices |= {_unprefixed(key): opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118

    def has_own_head(self, names: Names) -> bool:
        """Whether the head differs from the embedding. transformers then does not tie them."""
        head, table = (
            self.slices.get(_unprefixed(names.of(name))) for name in ("head", "embedding")
        )
        if head is None or table is None:
            return False
        shape, types = head.get_shape(), {head.get_dtype(), table.get_dtype()}
        if shape != table.get_shape() or not shape or not types <= _TYPES.keys():
            return True  # `Tensors` then says what is wrong with it.
        for start in range(0, shape[0], _ROWS_AT_ONCE):
            rows = slice(start, min(shape[0], start + _ROWS_AT_ONCE))
            if not np.array_equal(head[rows].astype(np.float32), table[rows].astype(np.float32)):
                return True
        return False


class Tensors:
    """Checks every name, shape and type against the model before anything is read."""

    def __init__(self, files: WeightFiles, names: Names, model: Transformer) -> None:
        self._source, self._names, self._model = files.source, names, model
        self._slices = dict(files.slices)
        if model.config.tie_embeddings and (head := _unprefixed(names.of("head"))) in self._slices:
            # The one matrix may have been saved under either name, or both.
            self._slices.setdefault(_unprefixed(names.of("embedding")), self._slices.pop(head))
        self._check()

    def read(self, weight: Weight, mesh: jax.sharding.Mesh, layer: int | None = None) -> jax.Array:
        """One layer of a weight, or all of it, in the file's type. Hosts read only their shards."""
        first = 0 if layer is None else 1  # One layer has no axis of layers.
        shape, axes = weight.shape[first:], weight.axes[first:]

        def shard(index: Any) -> np.ndarray:
            spans = [range(n)[each] for n, each in zip(shape, index, strict=True)]
            if axes[0] != "layers":
                return self._piece(weight, layer, spans)
            return np.stack([self._piece(weight, each, spans[1:]) for each in spans[0]])

        placed = sharding.named(mesh, *axes)
        return jax.make_array_from_callback(shape, placed, shard)

    def _piece(self, weight: Weight, layer: int | None, spans: list[range]) -> np.ndarray:
        """The part of one layer's weight that has these indices on each axis."""
        tensor, rows = self._slices[_unprefixed(self._names.of(weight.name, layer))], spans[0]
        size, dtype = self._shape(weight)[0], _TYPES[tensor.get_dtype()]
        if rows.start >= size:  # Nothing but the padding of the vocabulary.
            return np.zeros([len(span) for span in spans], dtype)
        offset = size * (self._names.qkv_index(weight.name) or 0)
        index = (
            slice(offset + rows.start, offset + min(size, rows.stop)),
            *(slice(span.start, span.stop) for span in spans[1:]),
        )
        piece = tensor[index[::-1]].T if self._is_transposed(weight) else tensor[index]
        if padding := len(rows) - len(piece):
            piece = np.pad(piece, ((0, padding), (0, 0)))
        return piece.astype(dtype, copy=False)

    def _shape(self, weight: Weight) -> list[int]:
        """Of one layer, without padding."""
        sizes = dict(zip(weight.axes, weight.shape, strict=True))
        real = sizes | {"vocabulary": self._model.vocab_size}
        return [real[axis] for axis in sizes if axis != "layers"]

    def _is_transposed(self, weight: Weight) -> bool:
        return self._names.transposed and weight.role == "hidden"

    def _check(self) -> None:
        unused = {key for key in self._slices if not _BUFFERS.fullmatch(key)}

        def check(weight: Weight) -> None:
            rows, *rest = self._shape(weight)
            shape = [rows * (1 if self._names.qkv_index(weight.name) is None else 3), *rest]
            shape = shape[::-1] if self._is_transposed(weight) else shape
            for layer in range(self._model.config.layers if "layers" in weight.axes else 1):
                name = self._names.of(weight.name, layer)
                if (tensor := self._slices.get(_unprefixed(name))) is None:
                    raise InputError(f"{self._source} lacks {name}, which its config.json needs.")
                if tensor.get_shape() != shape or tensor.get_dtype() not in _TYPES:
                    raise InputError(
                        f"In {self._source}, {name} is {tensor.get_dtype()} {tensor.get_shape()}, "
                        f"but its config.json needs floats of shape {shape}."
                    )
                unused.discard(_unprefixed(name))

        map_weights(check, self._model)
        if unused:
            raise InputError(f"{self._source} has {min(unused)!r:.100}, which is not implemented.")


def _file_names(files: ModelFiles) -> list[str]:
    name = files.record(CONFIG_FILE, _Config).transformers_weights
    if name is None:
        is_sharded = files.find(INDEX_FILE) and not files.find(WEIGHTS_FILE)
        name = INDEX_FILE if is_sharded else WEIGHTS_FILE
    if not name.endswith(".index.json"):
        return [name]
    files.require(name)
    return sorted(set(files.record(name, _Index).weight_map.values()))


def _unprefixed(name: str) -> str:
    """A model that was saved without its head has no prefix."""
    return re.sub(r"^(model|transformer)\.", "", name)
