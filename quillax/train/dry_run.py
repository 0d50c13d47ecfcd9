"""What a run would cost. The model is not allocated or compiled, and the folder is left alone."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType

from quillax import sharding
from quillax.config import Config, Remat
from quillax.data.batching.batches import Batches
from quillax.data.corpus import source_sizes, vocabulary_size
from quillax.data.packed_corpus import is_packed
from quillax.data.reading.sources import find
from quillax.errors import InputError
from quillax.interop.export import architecture
from quillax.model import Kernels, Transformer, flops_per_token, parameter_count
from quillax.model.kernels.hardware import Device
from quillax.tokenizers.vocabularies import load_tokenizer
from quillax.train import resume
from quillax.train.plan import Plan
from quillax.train.plugin_checks import check_plugins
from quillax.train.preflight import Preflight

# A source with fewer rows than this is tokenized rather than estimated. That is quick, and shows
# whether it is too short to train on.
_FEW_ROWS = 8


@dataclass(frozen=True)
class Estimate:
    parameters: int
    flops: float
    steps: int
    steps_done: int
    """Those that a resumed run or a branch would not repeat. The other figures include them."""
    tokens: int
    epochs: dict[str, float] | None
    """By source, if data was given."""
    epochs_are_exact: bool | None
    """Text that is not prepared is estimated from its files' sizes."""
    device: str
    mesh: dict[str, int]
    micro_batch_size: int
    remat: Remat
    bytes_per_device: int
    fits: bool
    export: dict[str, str]
    """For each format, the architecture that it would be, or why it cannot be exported."""


class _DataSummary(NamedTuple):
    """What the data decides about a run."""

    config: Config
    model: Transformer
    steps: int
    epochs: dict[str, float]
    is_exact: bool


def estimate(preflight: Preflight, device_name: str | None = None) -> Estimate:
    """For the settings' mesh, even if this machine lacks it, on the local or a named device."""
    device = Device.named(device_name) if device_name else Device.current()
    asked = preflight.config.mesh
    devices_per_replica = asked.fsdp * asked.context * asked.tensor
    devices = devices_per_replica * (
        asked.data or max(1, jax.device_count() // devices_per_replica)
    )
    shape = sharding.mesh_shape(preflight.config, devices)
    mesh = AbstractMesh(shape, sharding.MESH_AXES, (AxisType.Auto,) * len(shape))
    kernels = Kernels.for_training(preflight.config, mesh, device)
    summary = _from_file_sizes(preflight, kernels) or _from_data(preflight, kernels)
    config, model = summary.config, summary.model
    # Check the mesh again, now that the rows' length is known.
    sharding.mesh_shape(config, devices)
    check_plugins(config, model, is_new_run=not preflight.existing_run)
    plan = Plan.choose(config, model, device)

    tokens = summary.steps * config.train.batch_size * config.row_length
    frozen = config.optimizer.freeze_embeddings
    return Estimate(
        parameters=parameter_count(model),
        flops=float(tokens * flops_per_token(model, config.row_length, freeze_embeddings=frozen)),
        steps=summary.steps,
        steps_done=preflight.completed_steps,
        tokens=tokens,
        epochs=summary.epochs or None,
        epochs_are_exact=summary.is_exact if summary.epochs else None,
        device=device.name,
        mesh=dict(mesh.shape),
        micro_batch_size=plan.micro_batch_size,
        remat=plan.model.remat,
        bytes_per_device=plan.bytes_per_device,
        fits=plan.bytes_per_device <= device.memory,
        export={format: _exported_as(format, config) for format in ("hf", "gguf")},
    )


def _from_data(preflight: Preflight, kernels: Kernels) -> _DataSummary:
    """From the data, opened as the run would open it."""
    # Hashing token files takes a pass over them, and a new run has nothing to compare with.
    corpus = preflight.open_corpus(verify=preflight.existing_run is not None)
    run, model = preflight.build_run(corpus, kernels)
    epochs = Batches(corpus, run.config, run.history.position).epochs(run.steps)
    names = (source.name for source in corpus.sources)
    epochs_by_source = dict(zip(names, epochs, strict=True))
    return _DataSummary(run.config, model, run.steps, epochs_by_source, is_exact=True)


def _from_file_sizes(preflight: Preflight, kernels: Kernels) -> _DataSummary | None:
    """For a new run with no data yet, or with text that could take hours to tokenize.

    Otherwise it returns None, and the data itself must be opened.
    """
    config, data = preflight.config, preflight.config.data
    starting_model = preflight.starting_model
    if preflight.existing_run or (data.paths and not _needs_tokenizing(preflight)):
        return None
    if starting_model:
        if not preflight.tokenizer:
            resume.check_same_tokenizer(
                load_tokenizer(str(data.tokenizer)), starting_model.tokenizer
            )
        data = replace(data, tokenizer=starting_model.location)
    sizes = source_sizes(data) if data.paths else []
    if any(size.tokens < _FEW_ROWS * config.row_length for size in sizes):
        return None
    model = Transformer.sized(config.model, vocabulary_size(data), kernels)
    steps = preflight.count_steps(config, model, [size.tokens for size in sizes])
    tokens = steps * config.train.batch_size * config.row_length
    shares = zip(sizes, data.shares, strict=False)
    epochs = {size.name: tokens * share / size.tokens for size, share in shares}
    return _DataSummary(config, model, steps, epochs, all(size.is_exact for size in sizes))


def _needs_tokenizing(preflight: Preflight) -> bool:
    data, starting_model = preflight.config.data, preflight.starting_model
    if is_packed(data, preflight.config.model):
        return False  # File sizes do not tell how many rows chats or pairs will fill.
    if starting_model and starting_model.config.data.paths == data.paths:
        return False  # Its own run has tokenized them.
    return bool(find([*data.paths, *data.locations("validation")], quietly=True).documents)


def _exported_as(format: str, config: Config) -> str:
    try:
        return architecture(format, config.model)
    except InputError as refusal:
        return f"cannot be exported. {refusal}"
