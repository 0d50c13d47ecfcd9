"""What follows from the settings: the number of steps, and how a batch is split."""

import math
from dataclasses import dataclass

from quillax.config import Config
from quillax.data.batches import Batches
from quillax.errors import InputError
from quillax.model import Transformer, flops_per_token


def count_steps(config: Config, model: Transformer, batches: Batches | None) -> int:
    """The budget in steps, rounded up. Only epochs need the data."""
    budget, step_tokens = config.train, config.train.batch_size * config.model.context
    if budget.steps:
        return budget.steps
    if budget.tokens:
        return -(-budget.tokens // step_tokens)
    if budget.flops:
        return math.ceil(budget.flops / flops_per_token(model) / step_tokens)
    if batches is None:
        raise InputError("A budget in epochs needs data. Give --data, or another budget.")
    # An epoch of a mixture has as many tokens as its sources have together.
    return math.ceil(round((budget.epochs or 1) * batches.windows / budget.batch_size, 9))


@dataclass(frozen=True)
class BatchSplit:
    """A batch as `count` micro-batches of `rows`. Rows past the batch's size are unscored."""

    count: int
    rows: int

    @classmethod
    def choose(cls, config: Config, copies: int, most_per_device: int) -> "BatchSplit":
        size, micro = config.train.batch_size, config.train.micro_batch_size
        if micro and size % (micro * copies):
            raise InputError(
                f"train.batch-size ({size}) must be a multiple of train.micro-batch-size ({micro}) "
                f"times the devices that split a batch ({copies})."
            )
        per_device = -(-size // copies)
        if not micro:
            fewest = -(-per_device // most_per_device)
            # An exact split wastes nothing, so it is worth some more micro-batches.
            counts = (n for n in range(fewest, 2 * fewest + 1) if per_device % n == 0)
            micro = -(-per_device // next(counts, fewest))
        return cls(-(-per_device // micro), micro * copies)
