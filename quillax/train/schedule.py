"""The learning rate at each step. It is worked out on the host, so no schedule is compiled in."""

import math

from quillax.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1, in a run of `steps`."""
    warmup = config.warmup * steps
    if step < warmup:
        return config.peak_rate * step / warmup
    # The fall would end one step after the last, which therefore still learns.
    span = (config.decay if config.schedule == "wsd" else 1 - config.warmup) * steps
    left = min(1.0, (steps + 1 - step) / span) if span else 1.0
    if config.schedule == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    return config.peak_rate * (config.final_rate + (1 - config.final_rate) * left)
