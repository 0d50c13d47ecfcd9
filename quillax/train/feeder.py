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
    pieces = plan.batch.sharding.devices_indices_map(plan.batch.shape)
    own = np.zeros(plan.batch.shape[:2], bool)
    for device in pieces.keys() & devices:
        own[pieces[device][:2]] = True
    return np.flatnonzero(own.ravel()[:batch_size])


class Feeder:
    def __init__(self, batches: Batches, plan: Plan) -> None:
        self.batches, self.like = batches, plan.batch

    def abstract(self) -> Batch:
        """The shapes and shardings of every batch."""
        like = cast(IntArray, self.like)  # Lowering takes a shape in an array's place.
        tokens = Tokens(like, like, like) if self.batches.isolate else Tokens(like)
        source = tokens if self.batches.config.model.has_source else None
        return Batch(tokens._replace(source=source), like)

    def at(self, step: int) -> Batch:
        tokens, targets = self.batches.at(step)
        return Batch(jax.tree.map(self._laid_out, tokens), self._laid_out(targets, UNSCORED))

    def _laid_out(self, rows: IntArray, padding: int = 0) -> IntArray:
        """This host's rows, in their places in [micro-batches, rows, sequence]."""
        shape, placed = self.like.shape, self.like.sharding
        whole = np.full(shape, padding, np.int32)
        whole.reshape(-1, shape[2])[self.batches.rows] = rows
        if placed.is_fully_addressable:  # The compiled step shards a NumPy array faster itself.
            return whole
        return jax.make_array_from_callback(shape, placed, whole.__getitem__)
