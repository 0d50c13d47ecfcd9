"""What a caller can ask of a task. This module does not import JAX."""

from dataclasses import dataclass

from quillax.settings import Count, Natural, Seed, Settings, setting


@dataclass(frozen=True)
class TaskOptions(Settings):
    """For --task."""

    limit: Count | None = setting(None, "Score only the first so many questions.")
    shots: Natural = setting(0, "Solved examples before each question.")
    shots_from: str | None = setting(None, "A file of those. By default, the task's other items.")
    seed: Seed = setting(1234, "Chooses the examples.")
