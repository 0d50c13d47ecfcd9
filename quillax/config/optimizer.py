"""The settings of the optimizer."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from quillax.common.plugins import is_import_path
from quillax.config.settings import (
    Fraction,
    NonNegative,
    Positive,
    ProperFraction,
    Settings,
    setting,
)
from quillax.errors import InputError, suggest


@dataclass(frozen=True)
class OptimizerConfig(Settings):
    """The update rule and its schedule."""

    PREFIX = "optimizer."

    name: str = setting(
        "muon",
        "muon or adamw for hidden matrices, one of optax's as in optax:adafactor, or "
        "my_package:make_optimizer.",
    )
    learning_rate: Positive | None = setting(
        None,
        "Peak rate of hidden matrices at width 256; other groups scale with it. "
        "By default 0.02 for Muon and 0.002 for others.",
    )
    width_scaled: bool = setting(
        True, "muP: scale rates with the width, so that they transfer. Off, AdamW's are all equal."
    )
    weight_decay: NonNegative = setting(0.0, "Matrices shrink by this times the rate each step.")
    momentum: ProperFraction = setting(0.9, "Muon's momentum.")
    beta1: ProperFraction | None = setting(
        None, "Adam's first beta. By default 0.8 beside Muon, and else 0.9."
    )
    beta2: ProperFraction = setting(0.95, "Adam's second beta.")
    clip: NonNegative = setting(1.0, "Largest gradient norm. 0 turns clipping off.")
    schedule: Literal["wsd", "cosine"] = setting("wsd", "Warmup-stable-decay, or cosine.")
    warmup: Fraction = setting(0.01, "Fraction of the steps in which the rate rises.")
    decay: Fraction = setting(0.6, "Fraction of the steps in which wsd's rate falls.")
    final_rate: Fraction = setting(0.0, "Where the schedule ends, as a fraction of the peak.")
    freeze_embeddings: bool = setting(False, "Leave the token embeddings as they start.")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (0.02 if self.name == "muon" else 0.002)

    @property
    def first_beta(self) -> float:
        """`beta1`, or its default for this optimizer."""
        """`beta1`, or its default."""
        if self.beta1 is not None:
            return self.beta1
        return 0.8 if self.name == "muon" else 0.9

    def without_schedule(self) -> "OptimizerConfig":
        """With defaults for what a step takes as arguments, so that runs share a compilation."""
        arguments = ("learning_rate", "weight_decay", "schedule", "warmup", "decay", "final_rate")
        defaults = {key: getattr(OptimizerConfig, key) for key in arguments}
        return dataclasses.replace(self, **defaults)

    def validate(self) -> None:
        if self.name not in ("muon", "adamw") and not is_import_path(self.name):
            advice = suggest(
                self.name, ["muon", "adamw"], "Choose muon, adamw, optax:NAME or my_package:name."
            )
            raise InputError(f"optimizer.name cannot be {self.name!r:.80}. {advice}")
