"""Whether a bad step came from its batch or from the weights."""

import functools
import math

import optax
from jax.stages import Wrapped
from jaxtyping import Array, ArrayLike

from quillax.batch import Batch
from quillax.common.plugins import is_import_path
from quillax.config import Config, OptimizerConfig
from quillax.model import Params, Transformer
from quillax.model.kernels import JIT_CACHE_SIZE
from quillax.train.objectives import Objective, objective_for
from quillax.train.optimizer import trainable
from quillax.train.step import key_data, loss_and_gradients


def is_bad_step(loss: float, gradient_norm: float, config: Config, vocab_size: int) -> bool:
    """Whether the loss or the gradient looks like divergence."""
    if not (math.isfinite(loss) and math.isfinite(gradient_norm)):
        return True
    if is_import_path(config.train.objective):
        return False  # Its loss may have any scale.
    # When activations overflow, norm layers output zeros: a high loss with no gradient.
    has_overflowed = gradient_norm == 0 and loss > 1
    untrained_loss = math.log(vocab_size)
    return has_overflowed or loss > 2 * untrained_loss


def weights_are_healthy(model: Transformer, config: Config, params: Params, batch: Batch) -> bool:
    """Whether these weights would make a good step on this batch."""
    program = _jitted_loss_and_norm(
        model, config.optimizer.without_schedule(), objective_for(config.train)
    )
    loss, norm = program(params, batch, key_data(config.train.seed))
    return not is_bad_step(float(loss), float(norm), config, model.vocab_size)


@functools.lru_cache(JIT_CACHE_SIZE)
def _jitted_loss_and_norm(
    model: Transformer, config: OptimizerConfig, objective: Objective
) -> Wrapped:
    def loss_and_norm(params: Params, batch: Batch, key: ArrayLike) -> tuple[Array, Array]:
        loss, gradients, _ = loss_and_gradients(
            model, params, batch, key, trainable(model, config, params), objective
        )
        return loss, optax.tree.norm(gradients)

    return model.kernels.jit(loss_and_norm)
