"""A model on disk, ours or Hugging Face's, behind one interface."""

import abc
import functools
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from quillax.common import hub
from quillax.common.files import PathLike
from quillax.common.plugins import Allowed, check_allowed
from quillax.config import Config, DataConfig
from quillax.errors import InputError
from quillax.interop.config_json import imported_config
from quillax.interop.generation_config import imported_generation
from quillax.interop.tensors import Tensors, WeightFiles
from quillax.model import Kernels, Params, Transformer
from quillax.model.stacked import stack_indices
from quillax.model.weights import abstract_params, map_weights, merge_adapters
from quillax.saved.checkpoints import Checkpoints
from quillax.saved.run_folder import RunFolder
from quillax.tokenizers.imported_tokenizer import ImportedTokenizer, without_generation_config
from quillax.tokenizers.tokenizer import Tokenizer


def open_model(
    location: PathLike, step: int | None = None, allow_plugin: Allowed = ()
) -> "StoredModel":
    """Reads the settings and the tokenizer. The weights wait until they are asked for."""
    stored = open_unchecked(location, step)
    for plugin in stored.config.model.plugins:
        check_allowed(plugin, allow_plugin, stored.location)
    return stored


def open_unchecked(location: PathLike, step: int | None = None) -> "StoredModel":
    """The caller must refuse any plug-in before it asks for the weights, which would import it."""
    return (
        ImportedModel(location) if hub.is_hugging_face(location) else TrainedModel(location, step)
    )


class StoredModel(abc.ABC):
    """Any adapters are merged in, so neither its settings nor its weights have them."""

    location: str
    config: Config
    tokenizer: Tokenizer

    def model(self, kernels: Kernels = Kernels()) -> Transformer:  # noqa: B008
        return Transformer.sized(self.config.model, self.tokenizer.vocab_size, kernels)

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """Changes if the weights do."""

    @abc.abstractmethod
    def params(self, mesh: Mesh) -> Params:
        """All weights, in float32, as training holds them."""

    @abc.abstractmethod
    def pieces(self, mesh: Mesh) -> Iterator[Params]:
        """The weights outside the blocks, and then each block's, in any floating-point type."""


class TrainedModel(StoredModel):
    def __init__(self, location: PathLike, step: int | None = None) -> None:
        self.folder, self._step = RunFolder(location), step
        self.run = self.folder.read()
        self.location, self.tokenizer = str(self.folder.path), self.run.tokenizer
        if not self.run.history.origin:
            # Trained from scratch: a borrowed tokenizer's generation settings do not apply.
            self.tokenizer = without_generation_config(self.tokenizer)
        self.config = replace(self.run.config, model=replace(self.run.config.model, lora_rank=0))

    @property
    def identity(self) -> str:
        step = self.folder.require_step(self._step)
        return f"{(self.folder.checkpoints / f'{step}.json').read_bytes()!r}"  # Its checksums.

    def params(self, mesh: Mesh) -> Params:
        model = self.model().clone(config=self.run.config.model)
        self.folder.require_step(self._step)
        like = {"params": abstract_params(model, mesh)}
        restored = Checkpoints(self.folder).restore(like, self._step)
        if not model.config.lora_rank:
            return restored[1]["params"]
        placed = jax.tree.map(lambda leaf: leaf.sharding, abstract_params(self.model(), mesh))
        return jax.jit(functools.partial(merge_adapters, model), out_shardings=placed)(
            restored[1]["params"]
        )

    def pieces(self, mesh: Mesh) -> Iterator[Params]:
        outer = self.params(mesh)
        blocks = outer.pop("blocks")
        yield outer
        specs = self.config.model.layer_specs
        for layer in range(len(specs)):
            yield _rows(blocks, stack_indices(blocks, specs, layer))


@jax.jit
def _rows(blocks: Params, rows: dict[str, int]) -> Params:
    return {entry: jax.tree.map(itemgetter(row), blocks[entry]) for entry, row in rows.items()}


class ImportedModel(StoredModel):
    def __init__(self, location: PathLike) -> None:
        self._files = files = hub.ModelFiles(location)
        if files.find(hub.ADAPTER_FILE):
            raise InputError(
                f"{files.name} holds a PEFT adapter ({hub.ADAPTER_FILE}), which transformers would "
                "apply and Quillax cannot load. Merge it with PEFT's merge_and_unload, and save "
                "the result in a folder of its own."
            )
        files.require(hub.CONFIG_FILE)
        with files.parsing(hub.CONFIG_FILE):
            self._family, model = imported_config(files.json(hub.CONFIG_FILE))
        self.location = files.location
        self.tokenizer = ImportedTokenizer.from_files(files, imported_generation(files))
        if model.tie_embeddings and self._weights.has_own_head(self._family.weights):
            model = replace(model, tie_embeddings=False)
        self.config = Config(model, DataConfig(tokenizer=self.location))

    @property
    def identity(self) -> str:
        return f"{self.location} {[path.stat().st_mtime for path in self._weights.paths]}"

    @functools.cached_property
    def _weights(self) -> WeightFiles:
        return WeightFiles(self._files)

    @functools.cached_property
    def tensors(self) -> Tensors:
        return Tensors(self._weights, self._family.weights, self.model())

    def params(self, mesh: Mesh) -> Params:
        return map_weights(lambda w: self.tensors.read(w, mesh).astype(jnp.float32), self.model())

    def pieces(self, mesh: Mesh) -> Iterator[Params]:
        outer = map_weights(lambda weight: weight, self.model())
        blocks, read = outer.pop("blocks"), functools.partial(self.tensors.read, mesh=mesh)
        yield map_weights(lambda weight, _: read(weight), self.model(), outer)
        for layer in range(self.config.model.layers):
            yield map_weights(
                lambda weight, _, layer=layer: read(weight, layer=layer),
                self.model(),
                {"blocks": blocks},
            )["blocks"]
