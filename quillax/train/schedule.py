"""The learning rate at each step. It is worked out on the host, so no schedule is compiled in.

A level is a rate as a fraction of the peak rate. A `Ramp` joins a branch's schedule to the level at
which its parent stood.
"""

import math

from quillax.config import OptimizerConfig
from quillax.saved.run_folder import Ramp

# A rate that must rise after a branch takes this long, even if the warmup is shorter.
MIN_REWARMUP_STEPS = 100


def learning_rate(
    config: OptimizerConfig, step: int, steps: int, ramp: Ramp | None = None
) -> float:
    """The rate of `step`, counted from 1, in a run of `steps`."""
    if ramp:
        return config.peak_rate * _level_after_branch(config, step, steps, ramp)
    warmup = config.warmup * steps
    if step < warmup:
        return config.peak_rate * step / warmup
    return config.peak_rate * _decayed(config, 1.0, _decay_remaining(config, step, steps))


def branch_ramp(
    step: int,
    config: OptimizerConfig,
    steps: int,
    parent: OptimizerConfig,
    parent_steps: int,
    parent_ramp: Ramp | None,
) -> Ramp | None:
    """What keeps the rate continuous at `step`. A new peak rate scales it in proportion."""
    level = learning_rate(parent, step, parent_steps, parent_ramp) / parent.peak_rate
    if math.isclose(level, learning_rate(config, step, steps, parent_ramp) / config.peak_rate):
        return parent_ramp
    length = max(
        config.warmup * steps,
        parent.warmup * parent_steps - step,  # A warmup under way is not cut short.
        min(MIN_REWARMUP_STEPS, (steps - step) / 2),
    )
    return Ramp(step, level, length)


def _level_after_branch(config: OptimizerConfig, step: int, steps: int, ramp: Ramp) -> float:
    """From the parent's level, rise if the schedule is higher, and decay over what remains."""
    remaining_at_branch = _decay_remaining(config, ramp.step, steps)
    shortfall = max(0.0, _decayed(config, 1.0, remaining_at_branch) - ramp.level)
    level = ramp.level + shortfall * min(1.0, (step - ramp.step) / ramp.length)
    return _decayed(config, level, _decay_remaining(config, step, steps) / remaining_at_branch)


def _decay_remaining(config: OptimizerConfig, step: int, steps: int) -> float:
    """The fraction of the decay to come. It is 0 just after the last step, so no rate is 0."""
    span = (config.decay if config.schedule == "wsd" else 1 - config.warmup) * steps
    return min(1.0, (steps + 1 - step) / span) if span else 1.0


def _decayed(config: OptimizerConfig, level: float, remaining: float) -> float:
    """What `level` has decayed to, when the fraction `remaining` of the decay is to come."""
    if config.schedule == "cosine":
        remaining = (1 - math.cos(math.pi * remaining)) / 2
    floor = min(config.final_rate, level)
    return floor + (level - floor) * remaining
