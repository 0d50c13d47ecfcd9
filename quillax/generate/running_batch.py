"""The rows that decode together, and the cache behind them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quillax.batch import common_prefix_length
from quillax.generate.caches import RING_BUFFER_SLACK, Caches
from quillax.generate.job import Job
from quillax.generate.options import Sampling
from quillax.generate.programs import MAX_DECODE_STEPS, RowInputs
from quillax.generate.sampling import Penalties, SamplingParameters
from quillax.model import Cache

# Every size that shapes a program is rounded up to one of a few, so that few are compiled.
BATCH_SIZES = (1, 4, 8, 16, 32, 64, 128)

_MAX_TOP_K = 2**30  # Above any vocabulary's size, and within int32.
_IDLE = Sampling(temperature=0)


@dataclass
class Row:
    """A finished job's tokens stay in its row, as a prefix cache for later prompts."""

    job: Job | None = None
    tokens: list[int] = field(default_factory=list)
    """All but the last are in the cache."""

    @property
    def running(self) -> Job | None:
        return self.job if self.job and not self.job.is_over else None


class RunningBatch:
    def __init__(self, caches: Caches) -> None:
        self.caches = caches
        self.rows: list[Row] = []
        self.cache: Any = None
        self.cache_length = 0

    @property
    def jobs(self) -> list[Job]:
        return [job for row in self.rows if (job := row.running)]

    def longest_match(self, ids: Sequence[int]) -> tuple[int, int]:
        """The row that has cached the longest prefix of these tokens, and that prefix's length."""

        def reusable(tokens: list[int]) -> int:
            shared = common_prefix_length(tokens[:-1], ids)
            if not self.caches.has_ring_buffer:
                return shared
            # A ring buffer holds the latest window + RING_BUFFER_SLACK tokens. To continue from the
            # prefix takes the window before its end, so at most the slack may have been written
            # since. That includes any steps that decoding ran past the row's last token.
            written = len(tokens) + MAX_DECODE_STEPS
            is_overwritten = written > self.cache_length and written - shared > RING_BUFFER_SLACK
            return 0 if is_overwritten else shared

        shared = [reusable(row.tokens) for row in self.rows]
        return (int(np.argmax(shared)), max(shared)) if shared else (0, 0)

    def resize(self, min_rows: int, tokens: int = 0) -> None:
        """Take the smallest size for that many rows, and for the longest sequence's next token."""
        running = {index: row for index, row in enumerate(self.rows) if row.running}
        size = padded_batch_size(min_rows)
        longest = max(tokens, 1, *(len(job.ids) for job in self.jobs))
        length = self.caches.length_for(longest, size)
        if size == len(self.rows) and length == self.cache_length:
            return
        cache = self.caches.empty(size, length)
        for new, (old, row) in enumerate(running.items()):
            cache = self.caches.copy_row(self.cache, old, cache, new, tokens=len(row.tokens) - 1)
        self.cache = cache
        self.cache_length = length
        self.rows = list(running.values()) + [Row() for _ in range(size - len(running))]

    def admit(self, job: Job, cache: Cache, min_rows: int) -> None:
        """Give a row to a job whose prompt is in `cache`, when `min_rows` are to run in all."""
        # `min_rows` leaves this job out if another thread has just cancelled it.
        self.resize(max(min_rows, len(self.jobs) + 1), len(job.ids))
        free = [index for index, row in enumerate(self.rows) if not row.running]
        # Evict the shortest cached prefix.
        index = min(free, key=lambda index: len(self.rows[index].tokens))
        self.cache = self.caches.copy_row(cache, 0, self.cache, index, tokens=len(job.ids) - 1)
        self.rows[index] = Row(job, job.ids)


def row_inputs(jobs: Sequence[Job | None], length: int) -> RowInputs:
    """The jobs' settings as arrays, with up to `length` tokens of each, and room for more."""

    def per_row(value: Callable[[Job], Any], dtype: type = np.int32, idle: Any = 0) -> Any:
        return np.array([value(job) if job else idle for job in jobs], dtype)

    def setting(name: str) -> Any:
        return per_row(lambda job: getattr(job.sampling, name), np.float32, getattr(_IDLE, name))

    history: Any = np.zeros((len(jobs), length + MAX_DECODE_STEPS), np.int32)
    for row, job in enumerate(jobs):
        if job:
            seen = job.ids[job.penalty_window_start :]
            history[row, : len(seen)] = seen
    return RowInputs(
        history,
        history_start=per_row(lambda job: job.penalty_window_start),
        position=per_row(lambda job: len(job.ids) - 1),
        remaining=per_row(lambda job: job.remaining),
        stops_at_eos=per_row(lambda job: not job.sampling.ignore_eos, bool),
        wants_logprobs=per_row(lambda job: job.sampling.logprobs is not None, bool),
        penalties=Penalties(
            setting("repetition_penalty"),
            setting("frequency_penalty"),
            setting("presence_penalty"),
            per_row(lambda job: job.prompt_length - job.penalty_window_start),
        ),
        parameters=SamplingParameters(
            setting("temperature"),
            per_row(lambda job: min(job.sampling.top_k, _MAX_TOP_K)),
            setting("top_p"),
            setting("min_p"),
            per_row(lambda job: job.key, np.uint32, (0, 0)),
        ),
    )


def padded_batch_size(rows: int) -> int:
    return next(count for count in BATCH_SIZES if count >= rows)
