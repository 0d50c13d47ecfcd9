"""What training minimises: next-token or masked-token cross-entropy, or a plug-in's loss."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from quillax.batch import UNSCORED, Batch
from quillax.common import plugins
from quillax.config import TrainConfig
from quillax.errors import InputError
from quillax.model import Params, Transformer

type Hidden = Float[Array, "rows sequence width"]


class Loss(NamedTuple):
    """Sums over a micro-batch's rows.

    The step adds them up over the whole batch and divides by the total weight, so that neither
    gradient accumulation nor the mesh changes the result.
    """

    sum: ArrayLike
    weight: ArrayLike
    """What the mean is taken over: usually a count of tokens, or of pairs."""
    metrics: Mapping[str, ArrayLike]
    """Further sums, which are divided by the same weight and logged."""


class Objective(Hashable, Protocol):
    """The loss of one micro-batch, given the model's final hidden states for `batch.tokens`.

    The step runs that forward pass, so no objective can forget dropout or an auxiliary loss.
    """

    def __call__(
        self, model: Transformer, params: Params, batch: Batch, hidden: Hidden, /
    ) -> Loss: ...


@dataclass(frozen=True)
class CrossEntropy:
    """The sum of -log p(target), in nats.

    The data decides what is predicted: a decoder's targets are the next tokens, and an encoder's
    are the masked ones.
    """

    label_smoothing: float = 0.0

    def __call__(self, model: Transformer, params: Params, batch: Batch, hidden: Hidden) -> Loss:
        total = model.cross_entropy(
            params,
            hidden,
            batch.targets,
            is_sparse=model.is_sparse(batch),
            smoothing=self.label_smoothing,
        )
        return Loss(total, jnp.sum(batch.targets != UNSCORED), {})


CROSS_ENTROPY = CrossEntropy()


@dataclass(frozen=True)
class PluginObjective:
    """An objective from another package, whose result is checked whenever it is traced."""

    path: str
    function: Objective = field(hash=False)

    def __call__(self, model: Transformer, params: Params, batch: Batch, hidden: Hidden) -> Loss:
        result = self.function(model, params, batch, hidden)
        if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], Mapping)):
            raise InputError(
                f"The objective {self.path} must return (sum, weight, metrics), where metrics is "
                "a dict, which may be empty."
            )
        total, weight, metrics = result
        return Loss(
            self._scalar("sum", total),
            self._scalar("weight", weight),
            {name: self._scalar(f"metric {name}", value) for name, value in metrics.items()},
        )

    def _scalar(self, name: str, value: ArrayLike) -> Array:
        if shape := jnp.shape(value):
            raise InputError(
                f"The objective {self.path} returned a {name} of shape {shape}. Sum it over the "
                "rows and tokens, to one number."
            )
        return jnp.asarray(value, jnp.float32)


def objective_for(config: TrainConfig) -> Objective:
    if plugins.is_import_path(config.objective):
        return PluginObjective(config.objective, plugins.imported(config.objective))
    return CrossEntropy(config.label_smoothing)
