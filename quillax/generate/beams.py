"""Beam search, which stops by the same rule as transformers' default."""

import collections
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from quillax.generate.job import Job
from quillax.generate.options import Completion
from quillax.generate.prefill import Prefill
from quillax.generate.programs import Programs
from quillax.generate.running_batch import row_inputs
from quillax.tokenizers.tokenizer import to_utf8

JOBS_AT_ONCE = 256


class _Beam(NamedTuple):
    logprob: float
    ids: list[int]
    parent: int = 0
    """The index of the beam that it extends, whose cache it takes."""


class _Search:
    """One prompt's beams. A score is the log-probability over the new tokens' count, the end
    token included, to the power `length_penalty`."""

    def __init__(self, job: Job) -> None:
        self.job, sampling = job, job.sampling
        self.width = sampling.beams or 1
        self.stop_texts = [to_utf8(stop) for stop in sampling.stop]
        self.stop_ids = () if sampling.ignore_eos else job.tokenizer.stop_ids
        empty = _Beam(0.0, [])
        self.beams = [empty] if job.remaining else []
        self.finished = [] if job.remaining else [empty] * sampling.n

    @property
    def candidate_count(self) -> int:
        """Enough to leave `width` open beams, even if every beam's best tokens are end tokens."""
        return self.width * max(2, 1 + len(self.stop_ids))

    def advance(self, logprobs: np.ndarray, ids: np.ndarray) -> None:
        """Take each beam's likeliest next tokens. No beam is left once none can do better."""
        beams, width = self.beams, self.width
        totals = logprobs[: len(beams)] + np.array([[beam.logprob] for beam in beams], np.float32)
        order = np.argsort(-totals, axis=None, kind="stable")[: self.candidate_count]
        candidates = [
            _Beam(float(totals[row, at]), [*beams[row].ids, int(ids[row, at])], row)
            for row, at in zip(*np.unravel_index(order, totals.shape), strict=True)
            if totals[row, at] > -np.inf
        ]
        ended = [beam for beam in candidates[:width] if self._is_finished(beam.ids)]
        self.finished = sorted(self.finished + ended, key=self._score, reverse=True)[:width]
        beams = [beam for beam in candidates if not self._is_finished(beam.ids)][:width]
        if beams and len(self.finished) == width:
            best_open, worst_finished = beams[0], self.finished[-1]
            if self._score(best_open) <= self._score(worst_finished):
                beams = []
        self.beams = beams

    def as_jobs(self) -> list[Job | None]:
        """A job for each open beam, padded with None to `width` rows."""
        jobs: list[Job | None] = [None] * self.width
        for row, beam in enumerate(self.beams):
            jobs[row] = job = copy.copy(self.job)
            job.ids = self.job.ids + beam.ids
        return jobs

    def completions(self) -> Iterator[Completion]:
        request = self.job
        for beam in self.finished[: request.sampling.n]:
            # Replaying the ids through a new job decodes them and cuts the text at any stop.
            job = Job(request.tokenizer, request.config, request.prompt, request.sampling)
            job.extend(beam.ids)
            yield msgspec.structs.replace(job.completion(), score=self._score(beam))

    def _is_finished(self, ids: list[int]) -> bool:
        text = self.job.tokenizer.decode_bytes(ids) if self.stop_texts else b""
        is_stopped = ids[-1] in self.stop_ids or any(stop in text for stop in self.stop_texts)
        return is_stopped or len(ids) == self.job.remaining

    def _score(self, beam: _Beam) -> float:
        return beam.logprob / max(1, len(beam.ids)) ** self.job.sampling.length_penalty


def search(programs: Programs, jobs: Iterable[Job]) -> Iterator[Completion]:
    """The `n` best completions of each job, in order."""
    for _, same_settings in itertools.groupby(map(_Search, jobs), lambda each: each.job.sampling):
        while searches := list(itertools.islice(same_settings, JOBS_AT_ONCE)):
            yield from _search_batch(programs, searches)


def _search_batch(programs: Programs, searches: list[_Search]) -> Iterator[Completion]:
    """Several searches share a batch, and one that ends gives its rows to the next."""
    caches, width = programs.caches, searches[0].width
    longest = caches.length_for(max(each.job.max_length for each in searches))
    max_groups = max(1, min(caches.max_rows, caches.max_cached_tokens // longest) // width)
    # Each search has a group of `width` rows.
    next_power_of_two = 2 ** (len(searches) - 1).bit_length()
    groups: list[_Search | None] = [None] * min(max_groups, next_power_of_two)
    waiting = collections.deque(each for each in searches if each.beams)
    batch_size = len(groups) * width
    cache = caches.empty(batch_size, caches.length_for(len(searches[0].job.ids), batch_size))

    def grow(tokens: int) -> None:
        nonlocal cache
        old_length = cache.positions.shape[1]
        length = caches.length_for(tokens, batch_size)
        if length > old_length:
            smaller, cache = cache, caches.empty(batch_size, length)
            for row in range(batch_size):
                cache = caches.copy_row(smaller, row, cache, row, tokens=old_length)

    for next_to_yield in searches:
        while next_to_yield.beams:
            for group, occupant in enumerate(groups):
                is_free = occupant is None or not occupant.beams
                if waiting and is_free:
                    groups[group] = new = waiting.popleft()
                    prefill = Prefill(programs, new.job)
                    while prefill.tokens_left:
                        prefill.advance()
                    grow(prefill.tokens_done)
                    cache = caches.copy_row(
                        prefill.cache, 0, cache, group * width, prefill.tokens_done
                    )

            active = {n * width: each for n, each in enumerate(groups) if each and each.beams}
            jobs: list[Job | None] = [None] * batch_size
            parents = np.arange(batch_size, dtype=np.int32)
            for row, each in active.items():
                jobs[row : row + width] = each.as_jobs()
                parents[row : row + len(each.beams)] = [row + beam.parent for beam in each.beams]
            grow(max(len(job.ids) for job in jobs if job))
            rows = row_inputs(jobs, programs.penalty_window(cache.positions.shape[1]))
            cache, best = programs.beam_step(
                cache, parents, rows, programs.vocabulary, count=next_to_yield.candidate_count
            )
            logprobs, ids = map(np.asarray, best)
            for row, each in active.items():
                each.advance(logprobs[row:], ids[row:])
        yield from next_to_yield.completions()
