"""The rows that decode together, and the cache behind them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quillax.batch import common_prefix_length
from quillax.generate.caches import RING_BUFFER_SLACK, Caches
from quillax.generate.job import Job
from quillax.generate.options import Sampling
from quillax.generate.programs import MAX_DECODE_STEPS, Rows
from quillax.generate.sampling import Penalties, SamplingParameters
from quillax.model import Cache

# Every size that shapes a program is rounded up to one of a few, so that few are compiled.
SLOT_COUNTS = (1, 4, 8, 16, 32, 64, 128)

_IDLE = Sampling(temperature=0)


@dataclass
class Slot:
    """A finished job's tokens stay in its slot, as a prefix cache for later prompts."""

    job: Job | None = None
    tokens: list[int] = field(default_factory=list)
    """All but the last are in the cache."""

    @property
    def running(self) -> Job | None:
        return self.job if self.job and not self.job.is_over else None


class Slots:
    def __init__(self, caches: Caches) -> None:
        self.caches, self.length = caches, 0
        self.slots: list[Slot] = []
        self.cache: Any = None

    @property
    def jobs(self) -> list[Job]:
        return [job for slot in self.slots if (job := slot.running)]

    def longest_match(self, ids: Sequence[int]) -> tuple[int, int]:
        """The row that has cached the longest prefix of these tokens, and that prefix's length."""

        def reusable(tokens: list[int]) -> int:
            shared = common_prefix_length(tokens[:-1], ids)
            if not self.caches.has_ring_buffer:
                return shared
            # Decoding may have run some steps past the last token. Once a ring buffer has wrapped,
            # only its slack keeps those writes out of the attention window at the prefix's end.
            written = len(tokens) + MAX_DECODE_STEPS
            is_overwritten = written > self.length and written - shared > RING_BUFFER_SLACK
            return 0 if is_overwritten else shared

        shared = [reusable(slot.tokens) for slot in self.slots]
        return (int(np.argmax(shared)), max(shared)) if shared else (0, 0)

    def resize(self, rows: int, tokens: int = 0) -> None:
        """Take the smallest size for that many rows, and for the longest sequence's next token."""
        running = [row for row, slot in enumerate(self.slots) if slot.running]
        count = slot_count(rows)
        longest = max(tokens, 1, *(len(job.ids) for job in self.jobs))
        length = self.caches.length_for(longest, count)
        if count == len(self.slots) and length == self.length:
            return
        cache = self.caches.empty(count, length)
        slots = [self.slots[row] for row in running]
        for new, (old, slot) in enumerate(zip(running, slots, strict=True)):
            cache = self.caches.copy_row(self.cache, old, cache, new, tokens=len(slot.tokens) - 1)
        self.cache, self.length = cache, length
        self.slots = slots + [Slot() for _ in range(count - len(slots))]

    def admit(self, job: Job, cache: Cache, rows: int) -> None:
        """Give a slot to a job whose prompt is in `cache`, when `rows` are to run in all."""
        self.resize(max(rows, len(self.jobs) + 1), len(job.ids))  # Even if it was just cancelled.
        free = [row for row, slot in enumerate(self.slots) if not slot.running]
        row = min(free, key=lambda row: len(self.slots[row].tokens))
        self.cache = self.caches.copy_row(cache, 0, self.cache, row, tokens=len(job.ids) - 1)
        self.slots[row] = Slot(job, job.ids)


def rows_for(jobs: Sequence[Job | None], length: int) -> Rows:
    """The jobs' settings as arrays, with up to `length` tokens of each, and room for more."""

    def column(value: Callable[[Job], Any], dtype: type = np.int32, idle: Any = 0) -> Any:
        return np.array([value(job) if job else idle for job in jobs], dtype)

    def setting(name: str) -> Any:
        return column(lambda job: getattr(job.sampling, name), np.float32, getattr(_IDLE, name))

    history: Any = np.zeros((len(jobs), length + MAX_DECODE_STEPS), np.int32)
    for row, job in enumerate(jobs):
        if job:
            seen = job.ids[job.penalty_window_start :]
            history[row, : len(seen)] = seen
    return Rows(
        history,
        history_start=column(lambda job: job.penalty_window_start),
        position=column(lambda job: len(job.ids) - 1),
        remaining=column(lambda job: job.remaining),
        stops_at_eos=column(lambda job: not job.sampling.ignore_eos, bool),
        wants_scores=column(lambda job: job.sampling.logprobs is not None, bool),
        penalties=Penalties(
            setting("repetition_penalty"),
            setting("frequency_penalty"),
            setting("presence_penalty"),
            column(lambda job: job.prompt_length - job.penalty_window_start),
        ),
        parameters=SamplingParameters(
            setting("temperature"),
            column(lambda job: min(job.sampling.top_k, 2**30)),
            setting("top_p"),
            setting("min_p"),
            column(lambda job: job.key, np.uint32, (0, 0)),
        ),
    )


def slot_count(rows: int) -> int:
    return next(count for count in SLOT_COUNTS if count >= rows)
