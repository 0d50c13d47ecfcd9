"""Auxiliary losses and statistics: what parts report beside their output, with Flax's `sow`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float

Sown = Mapping[str, Any]
"""What Flax collected from one layer: {collection: {part: ... {name: (value, ...)}}}."""


class Aux(NamedTuple):
    """Each value is a mean over tokens: one for each row, or a scalar if a part sowed that."""

    losses: dict[str, Float[Array, " *batch"]]
    """Summed over the layers. A part multiplies by its own coefficient before it sows one."""
    statistics: dict[str, Float[Array, " *batch"]]
    """Averaged over the layers that report them. They have no gradient."""

    @classmethod
    def of(cls, layers: Sequence[Sown]) -> "Aux":
        """From each layer's `row_means`."""
        collected: dict[str, dict[str, list[Array]]] = {
            name: defaultdict(list) for name in cls._fields
        }
        for sown in layers:
            for (collection, *_, name), values in flatten_dict(sown).items():
                if collection in collected:
                    collected[collection][name] += jax.tree.leaves(values)
        losses = {name: _sum(each) for name, each in collected["losses"].items()}
        means = {name: _sum(each) / len(each) for name, each in collected["statistics"].items()}
        return cls(losses, jax.lax.stop_gradient(means))


def row_means(sown: Sown, batch: int) -> Sown:
    """Reduce each value to a mean per row if its first axis is the batch, or else to a scalar.

    Collections that `Aux` does not read keep only their names, for `check_parts` to refuse.
    """

    def mean(value: Array) -> Array:
        value = jnp.asarray(value, jnp.float32)
        if value.shape[:1] == (batch,):
            return value.reshape(batch, -1).mean(axis=1)
        return value.mean()

    return {
        collection: jax.tree.map(mean if collection in Aux._fields else lambda _: None, values)
        for collection, values in sown.items()
    }


def _sum(values: Sequence[Array]) -> Array:
    return sum(values, jnp.zeros(()))
