"""From a step's number to its batch, laid out as the compiled step takes it."""

from collections.abc import Iterable
from typing import cast

import jax
import numpy as np

from quillax.batch import UNSCORED, Batch, IntArray, Tokens
from quillax.data.batching.batches import Batches
from quillax.train.plan import Plan


def rows_on(devices: Iterable[jax.Device], plan: Plan, batch_size: int) -> np.ndarray:
    """The rows of a batch that these devices hold, and so all that their host must read."""
    indices = plan.batch.sharding.devices_indices_map(plan.batch.shape)
    is_local = np.zeros(plan.batch.shape[:2], bool)
    for device in indices.keys() & devices:
        micro_batches, rows, _ = indices[device]
        is_local[micro_batches, rows] = True
    return np.flatnonzero(is_local.ravel()[:batch_size])


class Feeder:
    def __init__(self, batches: Batches, plan: Plan) -> None:
        self.batches = batches
        self.spec = plan.batch

    def abstract(self) -> Batch:
        """The shapes and shardings of every batch."""
        spec = cast(IntArray, self.spec)  # Lowering takes a shape in an array's place.
        tokens = Tokens(spec)
        if self.batches.isolate:  # Documents that share a row must not attend to each other.
            tokens = Tokens(spec, positions=spec, segments=spec)
        source = tokens if self.batches.config.model.has_source else None
        return Batch(tokens._replace(source=source), spec)

    def at(self, step: int) -> Batch:
        tokens, targets = self.batches.at(step)
        return Batch(
            jax.tree.map(self._to_micro_batches, tokens), self._to_micro_batches(targets, UNSCORED)
        )

    def _to_micro_batches(self, rows: IntArray, padding: int = 0) -> IntArray:
        """This host's rows, in their places in [micro-batches, rows, sequence]."""
        shape, sharding = self.spec.shape, self.spec.sharding
        padded = np.full(shape, padding, np.int32)
        padded.reshape(-1, shape[2])[self.batches.rows] = rows
        if sharding.is_fully_addressable:  # The compiled step shards a NumPy array faster itself.
            return padded
        return jax.make_array_from_callback(shape, sharding, padded.__getitem__)
