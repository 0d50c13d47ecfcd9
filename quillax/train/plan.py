"""What follows from the settings: the number of steps, and how a batch fits in memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax

from quillax import sharding
from quillax.config import Config, Remat
from quillax.errors import InputError
from quillax.model import Transformer, flops_per_token
from quillax.model.kernels.hardware import Device
from quillax.model.stack import is_scanned
from quillax.train.memory import MemoryModel
from quillax.train.step import TrainState, abstract_state

USABLE_SHARE_OF_MEMORY = 0.85
# On a CPU, activation checkpointing is used even where memory is ample, if it saves this much.
CPU_REMAT_MIN_SAVED_BYTES = 2**29

DEVICES_PER_HOST = 8
# FSDP moves about 12 bytes a weight for each micro-batch. Between hosts, at 50 GB/s, that takes as
# long as an H100 takes to compute this many tokens.
TOKENS_TO_COVER_FSDP = 2**14


def count_steps(config: Config, model: Transformer, source_tokens: list[int]) -> int:
    """The budget in steps, rounded up. Only epochs need the sources' sizes."""
    budget, row_length = config.train, config.row_length
    if budget.steps:
        return budget.steps
    if budget.tokens:
        return _ceil_div(budget.tokens, budget.batch_size * row_length)
    if budget.flops:
        frozen = config.optimizer.freeze_embeddings
        per_token = flops_per_token(model, row_length, freeze_embeddings=frozen)
        return math.ceil(budget.flops / per_token / (budget.batch_size * row_length))
    if not source_tokens:
        raise InputError("A budget in epochs needs data. Give --data, or another budget.")
    # An epoch of a mixture has as many tokens as its sources have together.
    rows_per_epoch = sum(_ceil_div(tokens, row_length) for tokens in source_tokens)
    steps = (budget.epochs or 1) * rows_per_epoch / budget.batch_size
    return max(1, math.ceil(round(steps, 9)))  # Floating-point error must not add a step.


class _Candidate(NamedTuple):
    remat: Remat
    micro_batch_size: int
    micro_batches: int


@dataclass(frozen=True)
class Plan:
    """How a batch is split for gradient accumulation: `micro_batches` of `rows` rows each.

    If that is more rows than the batch has, the rest are padding, with no scored targets.
    """

    model: Transformer
    device: Device
    state: TrainState
    """Shapes and shardings alone."""
    micro_batches: int
    micro_batch_size: int
    """Rows on one device."""
    rows: int
    """Of a micro-batch, over all devices."""
    row_length: int
    bytes_per_device: int

    @property
    def batch(self) -> jax.ShapeDtypeStruct:
        """The shape and sharding of each of a batch's arrays."""
        assert self.model.kernels.mesh is not None
        batch_sharding = sharding.named(self.model.kernels.mesh, None, "batch", "sequence")
        shape = self.micro_batches, self.rows, self.row_length
        return jax.ShapeDtypeStruct(shape, "int32", sharding=batch_sharding)

    def check_memory(self) -> None:
        if self.bytes_per_device > 2 * self.device.memory:  # Far beyond the estimate's error.
            raise InputError(
                f"This needs about {self.bytes_per_device / 2**30:,.0f} GiB a device, which has "
                f"{self.device.memory / 2**30:,.0f}. Shrink the model or batch, or raise "
                "--mesh.fsdp."
            )

    @classmethod
    def choose(cls, config: Config, model: Transformer, device: Device) -> "Plan":
        """The least activation checkpointing that fits, with the largest micro-batches."""
        mesh = model.kernels.mesh
        assert mesh is not None
        state = abstract_state(model, config.optimizer, mesh)
        memory = MemoryModel(config, model, state)
        batch_shards = sharding.shards(mesh, "batch")
        per_device = _ceil_div(config.train.batch_size, batch_shards)
        sizes = _micro_batch_sizes(config, batch_shards, device)
        policies: list[Remat] = ["none", "products", "full"]
        if config.train.remat:
            policies = [config.train.remat]
        elif device.platform == "cpu":
            # In a scanned or large model, storing elementwise results is as slow as recomputing.
            largest = sizes[0]
            saving = memory.peak_bytes("none", largest, 1) - memory.peak_bytes(
                "products", largest, 1
            )
            if is_scanned(config.model, model.kernels) or saving > CPU_REMAT_MIN_SAVED_BYTES:
                policies.remove("none")

        # In order of preference, so the last needs the least memory.
        candidates = [
            _Candidate(remat, size, _ceil_div(per_device, size))
            for remat in policies
            for size in sizes
        ]
        limit = USABLE_SHARE_OF_MEMORY * device.memory
        fitting = [each for each in candidates if memory.peak_bytes(*each) <= limit]
        if not fitting:
            chosen = candidates[-1]
        elif mesh.shape["fsdp"] > 1 and mesh.size > DEVICES_PER_HOST * mesh.shape["data"]:
            # FSDP spans hosts, so take the first that best hides its communication.
            largest_fitting = max(each.micro_batch_size for each in fitting)
            enough_rows = min(largest_fitting, TOKENS_TO_COVER_FSDP / memory.tokens_per_row)
            chosen = next(each for each in fitting if each.micro_batch_size >= enough_rows)
        else:
            chosen = fitting[0]
        return cls(
            model=model.clone(remat=chosen.remat),
            device=device,
            state=state,
            micro_batches=chosen.micro_batches,
            micro_batch_size=chosen.micro_batch_size,
            rows=chosen.micro_batch_size * batch_shards,
            row_length=config.row_length,
            bytes_per_device=memory.peak_bytes(*chosen),
        )


def _micro_batch_sizes(config: Config, batch_shards: int, device: Device) -> list[int]:
    """The sizes worth trying, largest first."""
    size, asked = config.train.batch_size, config.train.micro_batch_size
    if asked and size % (asked * batch_shards):
        raise InputError(
            f"train.batch-size ({size}) must be a multiple of train.micro-batch-size ({asked}) "
            f"times the devices that split a batch ({batch_shards})."
        )
    if asked:
        return [asked]
    per_device = _ceil_div(size, batch_shards)
    tokens = device.micro_batch_tokens(config.model.width)
    largest = max(1, tokens // config.row_length)
    max_padding = per_device // 16  # Rows that only fill up the last micro-batch.
    sizes = set()
    for micro_batches in range(1, per_device + 1):
        rows = _ceil_div(per_device, micro_batches)
        padding = _ceil_div(per_device, rows) * rows - per_device
        if rows <= largest and padding <= max_padding:
            sizes.add(rows)
    return sorted(sizes, reverse=True)


def _ceil_div(numerator: int, denominator: int) -> int:
    """Exact even for counts too large for a float."""
    return (numerator + denominator - 1) // denominator
