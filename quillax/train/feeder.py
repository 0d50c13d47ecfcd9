"""From a step's number to its batch on the devices."""

import jax
import numpy as np

from quillax import sharding
from quillax.batch import UNSCORED, Batch
from quillax.data.batches import Batches
from quillax.train.plan import BatchSplit


class Feeder:
    """Each host reads only the rows that its devices hold."""

    def __init__(self, batches: Batches, split: BatchSplit, mesh: jax.sharding.Mesh) -> None:
        self.batches, self.shape = batches, (split.count, split.rows, batches.context)
        self.sharding = sharding.named(mesh, None, "batch", "sequence")
        pieces = self.sharding.addressable_devices_indices_map(self.shape).values()
        own = np.zeros(self.shape[:2], bool)
        for piece in filter(None, pieces):
            own[piece[:2]] = True
        self.rows = np.flatnonzero(own.ravel()[: batches.size])

    def at(self, step: int) -> Batch:
        tokens, targets = self.batches.at(step, self.rows)
        return Batch(jax.tree.map(self._placed, tokens), self._placed(targets, UNSCORED))

    def _placed(self, rows: np.ndarray, padding: int = 0) -> jax.Array:
        whole = np.full(self.shape, padding, np.int32)
        whole.reshape(-1, self.shape[2])[self.rows] = rows
        return jax.make_array_from_callback(self.shape, self.sharding, whole.__getitem__)
