"""Whether a bad step came from its batch or from the weights."""

import functools
import math
from typing import Any

import optax

from quillax.batch import Batch
from quillax.config import Config, OptimizerConfig
from quillax.model import Params, Transformer
from quillax.model.kernels import PROGRAMS_KEPT
from quillax.train.optimizer import trainable
from quillax.train.step import key_data, loss_and_gradients


def is_bad(loss: float, gradient_norm: float, vocab_size: int) -> bool:
    if not math.isfinite(loss + gradient_norm):
        return True
    # When activations overflow, the norms give zeros: an untrained loss, but no gradient.
    has_overflowed = gradient_norm == 0 and loss > 1
    untrained_loss = math.log(vocab_size)
    return has_overflowed or loss > 2 * untrained_loss


def are_sound(model: Transformer, config: Config, params: Params, batch: Batch) -> bool:
    """Whether these weights would make a good step on this batch."""
    program = _program(model, config.optimizer.without_schedule())
    loss, norm = program(params, batch, key_data(config.train.seed))
    return not is_bad(float(loss), float(norm), model.vocab_size)


@functools.lru_cache(PROGRAMS_KEPT)
def _program(model: Transformer, config: OptimizerConfig) -> Any:
    def loss_and_norm(params: Params, batch: Batch, key: Any) -> Any:
        loss, gradients = loss_and_gradients(
            model, params, batch, key, trainable(model, config, params)
        )
        return loss, optax.tree.norm(gradients)

    return model.kernels.jit(loss_and_norm)
