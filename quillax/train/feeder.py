"""From a step's number to its batch on the devices."""

import jax
import numpy as np

from quillax import sharding
from quillax.batch import UNSCORED, Batch, Tokens
from quillax.data.batches import Batches
from quillax.train.plan import Plan


class Feeder:
    """Each host reads only the rows that its devices hold."""

    def __init__(self, batches: Batches, plan: Plan) -> None:
        self.batches, self.shape = batches, (plan.micro_batches, plan.rows, batches.context)
        assert plan.model.kernels.mesh is not None
        self.sharding = sharding.named(plan.model.kernels.mesh, None, "batch", "sequence")
        pieces = self.sharding.addressable_devices_indices_map(self.shape).values()
        own = np.zeros(self.shape[:2], bool)
        for piece in filter(None, pieces):
            own[piece[:2]] = True
        self.rows = np.flatnonzero(own.ravel()[: batches.size])

    def abstract(self) -> Batch:
        """The shapes and shardings of every batch."""
        array = jax.ShapeDtypeStruct(self.shape, np.int32, sharding=self.sharding)
        return Batch(Tokens(array, array, array) if self.batches.isolate else Tokens(array), array)

    def at(self, step: int) -> Batch:
        tokens, targets = self.batches.at(step, self.rows)
        return Batch(jax.tree.map(self._placed, tokens), self._placed(targets, UNSCORED))

    def _placed(self, rows: np.ndarray, padding: int = 0) -> jax.Array:
        whole = np.full(self.shape, padding, np.int32)
        whole.reshape(-1, self.shape[2])[self.rows] = rows
        return jax.make_array_from_callback(self.shape, self.sharding, whole.__getitem__)
