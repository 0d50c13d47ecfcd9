"""Continuous batching: jobs queue for the rows of a batch, and a freed row takes the next."""

import collections
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from quillax.batch import common_prefix_length
from quillax.generate.drafts import DRAFT_TOKENS
from quillax.generate.job import Job
from quillax.generate.prefill import CHUNK_LENGTHS, Prefill
from quillax.generate.programs import MAX_DECODE_STEPS, NO_TOKEN, Programs
from quillax.generate.running_batch import RunningBatch, padded_batch_size, row_inputs
from quillax.model import Cache

STEPS_BETWEEN_HOST_CHECKS = 4
MAX_OPEN_JOBS = 256


class Engine:
    """Any thread may submit or cancel a job. Whoever wants progress calls `step`."""

    def __init__(self, programs: Programs) -> None:
        self.programs = programs
        self.waiting: collections.deque[Job] = collections.deque()
        self._batch = RunningBatch(programs.caches)
        self._step_lock = threading.Lock()
        self._prefill: Prefill | None = None
        self._spare_cache: Cache | None = None  # The last prefill's, for the next to reuse.

    @property
    def running(self) -> list[Job]:
        """The jobs that have a row, or are being prefilled for one."""
        jobs, prefill = self._batch.jobs, self._prefill
        if prefill and not prefill.job.is_over:
            jobs.append(prefill.job)
        return jobs

    def in_order(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Each job once it and all before it have finished. `jobs` is read lazily."""
        unread = iter(jobs)
        open_jobs = collections.deque[Job]()
        try:
            while True:
                while len(open_jobs) < MAX_OPEN_JOBS and (job := next(unread, None)):
                    open_jobs.append(job)
                    self.waiting.append(job)
                if not open_jobs:
                    return
                while not open_jobs[0].is_over:
                    self.step()
                yield open_jobs.popleft()
        finally:
            for job in open_jobs:
                job.is_cancelled = True

    def step(self) -> None:
        """Prefill some waiting prompts, and then decode a few tokens for each running job."""
        with self._step_lock:
            try:
                self._admit()
                if self._batch.jobs:
                    self._decode()
            except BaseException:
                # The cache may have been donated. Jobs that are still wanted are prefilled again.
                self.waiting.extendleft(
                    job for job in self.running[::-1] if job not in self.waiting
                )
                self._batch = RunningBatch(self.programs.caches)
                self._prefill = None
                self._spare_cache = None
                raise

    def _admit(self) -> None:
        # A job that is streaming waits for one chunk of prefill at most.
        is_streaming = any(job.listener for job in self._batch.jobs)
        token_budget = CHUNK_LENGTHS[-1] * (1 if is_streaming else self.programs.caches.max_rows)
        while token_budget > 0 and (prefill := self._next_prefill()):
            job = prefill.job
            needs_prefill = job.remaining > 0 or job.prompt_logprobs is not None
            if prefill.tokens_left and needs_prefill and not job.is_over:
                token_budget -= prefill.advance()
                continue
            if not job.remaining:
                job.finish_without_tokens()
            elif not job.is_over:
                self._batch.admit(job, prefill.cache, self._rows_wanted())
            self._prefill, self._spare_cache = None, prefill.cache

    def _next_prefill(self) -> Prefill | None:
        while self.waiting and self.waiting[0].is_over:
            self.waiting.popleft()
        if (
            not self._prefill
            and self.waiting
            and self._can_share_cache([*self.running, self.waiting[0]])
        ):
            job, caches = self.waiting[0], self.programs.caches
            needs_whole_prefill = (
                job.awaits_prompt_logprobs or job.source_length > 0 or not caches.can_rewind
            )
            if needs_whole_prefill:
                row, cached = 0, 0
            else:
                row, cached = self._batch.longest_match(job.ids[:-1])
            cache, self._spare_cache = self._spare_cache, None
            if not cache or cache.positions.shape[1] != caches.length_for(len(job.ids)):
                cache = caches.empty(1, caches.length_for(len(job.ids)))
            cache = caches.copy_row(self._batch.cache, row, cache, 0, tokens=cached)
            self._prefill = Prefill(self.programs, job, cache, cached)
            self.waiting.popleft()
        return self._prefill

    def _can_share_cache(self, jobs: list[Job]) -> bool:
        """Whether these can share a cache until the longest has finished."""
        caches = self.programs.caches
        if len(jobs) > self.programs.caches.max_rows:
            return False
        length = caches.length_for(max(job.max_length for job in jobs))
        return len(jobs) == 1 or padded_batch_size(len(jobs)) * length <= caches.max_cached_tokens

    def _rows_wanted(self) -> int:
        """How many rows will run. It counts waiting jobs, so that the cache grows only once."""
        jobs = self.running
        for number in range(min(len(self.waiting), self.programs.caches.max_rows)):
            job = self.waiting[number]
            if not self._can_share_cache([*jobs, job]):
                break
            if not job.is_over:
                jobs.append(job)
        return len(jobs)

    def _decode(self) -> None:
        batch = self._batch
        batch.resize(self._rows_wanted())
        jobs = [row.running for row in batch.rows]
        if not (running := [job for job in jobs if job]):  # They were just cancelled.
            return
        rows = row_inputs(jobs, self.programs.penalty_window(batch.cache_length))
        if batch.caches.is_ring_buffer(batch.cache_length):
            max_steps = MAX_DECODE_STEPS
        else:
            cached_tokens = max(len(job.ids) for job in running) - 1  # The last is not cached yet.
            max_steps = batch.cache_length - cached_tokens

        may_speculate = len(jobs) == 1 and max_steps > DRAFT_TOKENS and batch.caches.can_rewind
        lookup = running[0].prompt_lookup if may_speculate else None
        history_end = len(running[0].ids) - running[0].penalty_window_start
        draft = lookup.draft(np.asarray(rows.history[0, :history_end])) if lookup else None
        if draft is not None:
            rows.history[0, history_end : history_end + DRAFT_TOKENS] = draft

        awaits_first_token = any(
            job.listener and len(job.ids) == job.prompt_length for job in running
        )
        if draft is not None or awaits_first_token:
            steps = 1
        elif lookup or any(job.listener or job.sampling.stop for job in running):
            # Drafting, streaming and matching stop texts all happen on the host.
            steps = min(max_steps, STEPS_BETWEEN_HOST_CHECKS)
        else:
            steps = min(max_steps, MAX_DECODE_STEPS)

        tokens_per_step = 1 if draft is None else DRAFT_TOKENS + 1
        batch.cache, sampled = self.programs.decode(
            batch.cache, rows, self.programs.vocabulary, steps, tokens_per_step=tokens_per_step
        )
        sampled = sampled.on_host()
        new_tokens = int(np.sum(sampled.ids[0] != NO_TOKEN))
        if lookup and draft is not None:
            accepted = common_prefix_length(sampled.ids[0].tolist(), draft.tolist())
            lookup.update(accepted)
            new_tokens = accepted + 1  # The sample after the last accepted token is right too.
        for row, job in enumerate(jobs):
            if job:
                scored = sampled.on_host(np.s_[row, :new_tokens])
                job.extend(scored.ids.tolist(), scored)
