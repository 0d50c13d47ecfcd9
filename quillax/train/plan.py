"""What follows from the settings: the number of steps, and how a batch fits in memory."""

import math
from dataclasses import dataclass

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
WORTH_SAVING_ON_A_CPU = 2**29

# FSDP moves about 12 bytes a weight for each micro-batch. Between hosts, at 50 GB/s, an H100 needs
# this many tokens to have as much computing to do.
DEVICES_PER_HOST, TOKENS_TO_COVER_FSDP = 8, 2**14


def count_steps(config: Config, model: Transformer, source_tokens: list[int]) -> int:
    """The budget in steps, rounded up. Only epochs need the sources' sizes."""
    budget, context = config.train, config.row_length
    if budget.steps:
        return budget.steps
    if budget.tokens:
        return -(-budget.tokens // (budget.batch_size * context))
    if budget.flops:
        frozen = config.optimizer.freeze_embeddings
        per_token = flops_per_token(model, context, freeze_embeddings=frozen)
        return math.ceil(budget.flops / per_token / (budget.batch_size * context))
    if not source_tokens:
        raise InputError("A budget in epochs needs data. Give --data, or another budget.")
    # An epoch of a mixture has as many tokens as its sources have together.
    windows = sum(-(-tokens // context) for tokens in source_tokens)
    return max(1, math.ceil(round((budget.epochs or 1) * windows / budget.batch_size, 9)))


@dataclass(frozen=True)
class Plan:
    """Gradient accumulation over `micro_batches` of `rows`. Rows past the batch are unscored."""

    model: Transformer
    device: Device
    state: TrainState
    """Shapes and shardings alone."""
    micro_batches: int
    micro_batch_size: int
    rows: int
    row_length: int
    bytes_per_device: int

    @property
    def batch(self) -> jax.ShapeDtypeStruct:
        """The shape and sharding of each of a batch's arrays."""
        assert self.model.kernels.mesh is not None
        placed = sharding.named(self.model.kernels.mesh, None, "batch", "sequence")
        shape = self.micro_batches, self.rows, self.row_length
        return jax.ShapeDtypeStruct(shape, "int32", sharding=placed)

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
        copies, memory = sharding.shards(mesh, "batch"), MemoryModel(config, model, state)
        per_device = -(-config.train.batch_size // copies)
        policies: list[Remat] = ["none", "products", "full"]
        if config.train.remat:
            policies = [config.train.remat]
        elif device.platform == "cpu":
            # A scan's or a large model's small results cost about as much to keep as to redo.
            micro = _micro_batch_sizes(config, copies, device)[0]
            saving = memory.bytes("none", micro, 1) - memory.bytes("products", micro, 1)
            if is_scanned(config.model, model.kernels) or saving > WORTH_SAVING_ON_A_CPU:
                policies.remove("none")
        options = [
            (remat, micro, -(-per_device // micro))
            for remat in policies
            for micro in _micro_batch_sizes(config, copies, device)
        ]
        limit = USABLE_SHARE_OF_MEMORY * device.memory
        fitting = [option for option in options if memory.bytes(*option) <= limit] or options[-1:]
        spans_hosts = mesh.shape["fsdp"] > 1 and mesh.size > DEVICES_PER_HOST * mesh.shape["data"]
        # Between hosts, prefer micro-batches with enough rows to hide FSDP's communication.
        enough = TOKENS_TO_COVER_FSDP / memory.tokens_per_row if spans_hosts else 0
        remat, micro, count = max(fitting, key=lambda option: min(option[1], enough))
        needed = memory.bytes(remat, micro, count)
        sizes = count, micro, micro * copies, config.row_length
        return cls(model.clone(remat=remat), device, state, *sizes, needed)


def _micro_batch_sizes(config: Config, copies: int, device: Device) -> list[int]:
    size, asked = config.train.batch_size, config.train.micro_batch_size
    if asked and size % (asked * copies):
        raise InputError(
            f"train.batch-size ({size}) must be a multiple of train.micro-batch-size ({asked}) "
            f"times the devices that split a batch ({copies})."
        )
    per_device = -(-size // copies)
    tokens = device.micro_batch_tokens(config.model.width)
    largest = min(per_device, max(1, tokens // config.row_length))
    # For each number of micro-batches, the size that pads least. That may waste a sixteenth.
    even = {-(-per_device // count) for count in range(1, per_device + 1)}
    sizes = [n for n in even if n <= largest and -per_device % n <= per_device // 16]
    return [asked] if asked else sorted(sizes, reverse=True)
