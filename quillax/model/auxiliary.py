"""Auxiliary losses and statistics: what parts report beside their output."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float

COLLECTIONS = ("losses", "statistics")
"""The Flax collections that a part may sow into."""

Sown = Mapping[str, Any]
"""What Flax collected from one layer: {collection: {part: ... {name: (value, ...)}}}."""


class Aux(NamedTuple):
    """Each value is a mean over the batch's tokens."""

    losses: dict[str, Float[Array, ""]]
    """Already weighted, and summed over the layers."""
    statistics: dict[str, Float[Array, ""]]
    """Averaged over the layers that report them. They have no gradient."""

    @classmethod
    def of(cls, layers: Iterable[Sown]) -> "Aux":
        """From `layer_means`, where a scan's values have an axis for its layers."""
        found: dict[str, dict[str, list[Array]]] = {name: defaultdict(list) for name in COLLECTIONS}
        for sown in layers:
            for (collection, *_, name), values in flatten_dict(sown).items():
                found[collection][name] += [value.ravel() for value in jax.tree.leaves(values)]
        losses = {name: jnp.concatenate(each).sum() for name, each in found["losses"].items()}
        means = {name: jnp.concatenate(each).mean() for name, each in found["statistics"].items()}
        return cls(losses, jax.lax.stop_gradient(means))


def layer_means(sown: Sown) -> Sown:
    """A part may sow a value for each token, or their mean."""
    return jax.tree.map(lambda value: jnp.mean(value, dtype=jnp.float32), sown)
