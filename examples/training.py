"""An objective of one's own. From the folder above this one:

export PYTHONPATH=.
quillax train runs/focal --data book.txt --train.objective examples.training:focal_loss
"""

import jax.numpy as jnp

from quillax.batch import UNSCORED


def focal_loss(model, params, batch, hidden):
    """-(1 - p)^2 log p (Lin et al. 2017), which counts tokens that are easy for less."""
    log_p = model.log_probabilities(params, hidden, batch.targets)  # 0 where unscored.
    losses = -((1 - jnp.exp(log_p)) ** 2) * log_p
    tokens = jnp.sum(batch.targets != UNSCORED)
    return losses.sum(), tokens, {"cross_entropy": -log_p.sum()}
