"""What a caller can ask of an evaluation. This module does not import JAX."""

from dataclasses import dataclass
from typing import Literal

from quillax.config.settings import Count, Natural, Seed, Settings, setting


@dataclass(frozen=True)
class BleuOptions(Settings):
    """For an encoder-decoder."""

    beams: Count = setting(4, "Beams for each source.")
    length_penalty: float = setting(1.0, "As for generate.")
    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] | None = setting(
        None, "How sacreBLEU splits words. By default 13a, or zh if the targets are Chinese."
    )


@dataclass(frozen=True)
class TaskOptions(Settings):
    """For --task."""

    limit: Count | None = setting(None, "Score only the first so many questions.")
    shots: Natural = setting(0, "Solved examples before each question.")
    shots_from: str | None = setting(None, "A file of those. By default, the task's other items.")
    seed: Seed = setting(1234, "Chooses the examples.")
