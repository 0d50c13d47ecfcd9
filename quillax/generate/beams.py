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
from quillax.generate.programs import Programs, Scored
from quillax.generate.slots import rows_for
from quillax.tokenizers.tokenizer import to_utf8

JOBS_AT_ONCE = 256


class _Beam(NamedTuple):
    logprob: float
    ids: list[int]
    parent: int = 0


class _Search:
    """One prompt's beams. A score is the log-probability over the new tokens' count, the end
    token included, to the power `length_penalty`."""

    def __init__(self, job: Job) -> None:
        self.job, options = job, job.sampling
        self.width, self.stops = options.beams or 1, [to_utf8(stop) for stop in options.stop]
        self.ends = () if options.ignore_eos else job.tokenizer.stop_ids
        start = [_Beam(0.0, [])]
        self.beams, self.finished = (start, []) if job.remaining else ([], start * options.n)

    @property
    def candidates(self) -> int:
        """Enough that `width` go on, even if each beam's likeliest tokens all end it."""
        return self.width * max(2, 1 + len(self.ends))

    def advance(self, logprobs: np.ndarray, ids: np.ndarray) -> None:
        """Take each beam's likeliest next tokens. No beam is left once none can do better."""
        beams, width = self.beams, self.width
        totals = logprobs[: len(beams)] + np.array([[beam.logprob] for beam in beams], np.float32)
        order = np.argsort(-totals, axis=None, kind="stable")[: self.candidates]
        candidates = [
            _Beam(float(totals[row, at]), [*beams[row].ids, int(ids[row, at])], row)
            for row, at in zip(*np.unravel_index(order, totals.shape), strict=True)
            if totals[row, at] > -np.inf
        ]
        ended = [beam for beam in candidates[:width] if self._is_finished(beam.ids)]
        self.finished = sorted(self.finished + ended, key=self._score, reverse=True)[:width]
        beams = [beam for beam in candidates if not self._is_finished(beam.ids)][:width]
        is_full = beams and len(self.finished) == width
        is_beaten = is_full and self._score(beams[0]) <= self._score(self.finished[-1])
        self.beams = [] if is_beaten else beams

    def as_jobs(self) -> list[Job | None]:
        jobs: list[Job | None] = [None] * self.width
        for row, beam in enumerate(self.beams):
            jobs[row] = job = copy.copy(self.job)
            job.ids = self.job.ids + beam.ids
        return jobs

    def completions(self) -> Iterator[Completion]:
        like = self.job
        for beam in self.finished[: like.sampling.n]:
            job = Job(like.tokenizer, like.model, like.prompt, like.sampling)
            job.take(Scored(*[np.array(beam.ids, int)] * 4))  # type: ignore[arg-type]
            yield msgspec.structs.replace(job.completion(), score=self._score(beam))

    def _is_finished(self, ids: list[int]) -> bool:
        text = self.job.tokenizer.decode_bytes(ids) if self.stops else b""
        is_stopped = ids[-1] in self.ends or any(stop in text for stop in self.stops)
        return is_stopped or len(ids) == self.job.remaining

    def _score(self, beam: _Beam) -> float:
        return beam.logprob / max(1, len(beam.ids)) ** self.job.sampling.length_penalty


def search(programs: Programs, jobs: Iterable[Job]) -> Iterator[Completion]:
    """The `n` best completions of each job, in order."""
    for _, alike in itertools.groupby(map(_Search, jobs), lambda each: each.job.sampling):
        while searches := list(itertools.islice(alike, JOBS_AT_ONCE)):
            yield from _together(programs, searches)


def _together(programs: Programs, searches: list[_Search]) -> Iterator[Completion]:
    """Several share a batch, and one that ends gives its rows to the next."""
    caches, width = programs.caches, searches[0].width
    longest = caches.length_for(max(each.job.end for each in searches))
    count = max(1, min(caches.most_rows, caches.most_tokens // longest) // width)
    # Each search has a group of `width` rows.
    groups: list[_Search | None] = [None] * min(count, 2 ** (len(searches) - 1).bit_length())
    waiting = collections.deque(each for each in searches if each.beams)
    size = len(groups) * width
    cache = caches.empty(size, caches.length_for(len(searches[0].job.ids), size))

    def grow(tokens: int) -> None:
        nonlocal cache
        if (length := caches.length_for(tokens, size)) > (old := cache.positions.shape[1]):
            smaller, cache = cache, caches.empty(size, length)
            for row in range(size):
                cache = caches.copied(smaller, row, old, cache, row)

    for awaited in searches:
        while awaited.beams:
            for group, occupant in enumerate(groups):
                if waiting and not (occupant and occupant.beams):
                    groups[group] = new = waiting.popleft()
                    prefill = Prefill(programs, new.job)
                    while prefill.left:
                        prefill.advance()
                    grow(prefill.done)
                    cache = caches.copied(prefill.cache, 0, prefill.done, cache, group * width)

            active = {n * width: each for n, each in enumerate(groups) if each and each.beams}
            jobs: list[Job | None] = [None] * size
            parents = np.arange(size, dtype=np.int32)
            for row, each in active.items():
                jobs[row : row + width] = each.as_jobs()
                parents[row : row + len(each.beams)] = [row + beam.parent for beam in each.beams]
            grow(max(len(job.ids) for job in jobs if job))
            rows = rows_for(jobs, programs.penalty_window(cache.positions.shape[1]))
            cache, best = programs.beam_step(
                cache, parents, rows, programs.vocabulary, count=awaited.candidates
            )
            logprobs, ids = map(np.asarray, best)
            for row, each in active.items():
                each.advance(logprobs[row:], ids[row:])
        yield from awaited.completions()
