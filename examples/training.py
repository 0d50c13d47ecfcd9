"""An objective and an optimizer of one's own. From the folder above this one:

    export PYTHONPATH=.
    quillax train runs/mine --data book.txt --train.objective examples.training:focal_loss \
        --optimizer.name examples.training:lion
"""

import jax.numpy as jnp
import optax

from quillax.batch import UNSCORED
from quillax.train.optimizer import scale_by_group


def focal_loss(model, params, batch, hidden):
    """-(1 - p)^2 log p (Lin et al. 2017), which counts tokens that are easy for less."""
    log_p = model.log_probabilities(params, hidden, batch.targets)  # 0 where unscored.
    losses = -((1 - jnp.exp(log_p)) ** 2) * log_p
    tokens = jnp.sum(batch.targets != UNSCORED)
    return losses.sum(), tokens, {"cross_entropy": -log_p.sum()}


def lion(model, config, learning_rate, weight_decay):
    """Lion's direction, with Quillax's parameter groups, muP and weight decay."""
    return optax.chain(
        optax.scale_by_lion(b1=config.first_beta),
        scale_by_group(model, config, learning_rate, weight_decay),
    )
