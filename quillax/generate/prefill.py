"""Chunked prefill: running a prompt through the model, into a cache of its own."""

import numpy as np

from quillax.batch import PADDING, Tokens
from quillax.data.batching.packing import round_length
from quillax.generate.caches import RING_BUFFER_SLACK
from quillax.generate.job import Job
from quillax.generate.programs import Programs
from quillax.model import Cache

CHUNK_LENGTHS = (16, 64, RING_BUFFER_SLACK)
SHORTEST_SOURCE = 32


class Prefill:
    """Covers all but the job's last token, which is the input of the first decode step."""

    def __init__(
        self, programs: Programs, job: Job, cache: Cache | None = None, cached: int = 0
    ) -> None:
        """The first `cached` tokens are already in `cache`."""
        self.programs = programs
        self.job = job
        self.tokens_done = cached
        self.cache = cache or programs.caches.empty(1, programs.caches.length_for(len(job.ids)))
        self._scores_prompt = job.awaits_prompt_logprobs

    @property
    def tokens_left(self) -> int:
        return len(self.job.ids) - 1 - self.tokens_done

    def advance(self) -> int:
        """Prefill one chunk, and return its length."""
        if self.job.source_length:
            return self._encode_source()
        # A chunk may be up to a third padding, since a pass has a cost however short it is.
        length = max(
            (n for n in CHUNK_LENGTHS if n <= 1.5 * self.tokens_left), default=CHUNK_LENGTHS[0]
        )
        count = min(length, self.tokens_left)
        start, end = self.tokens_done, self.tokens_done + count
        ids, positions, next_ids = np.full((3, 1, length), PADDING, np.int32)
        ids[0, :count] = self.job.ids[start:end]
        positions[0, :count] = range(start, end)
        next_ids[0, :count] = self.job.ids[start + 1 : end + 1]
        targets = next_ids[0] if self._scores_prompt else None
        self.cache, scored = self.programs.prefill(self.cache, Tokens(ids, positions), targets)
        if scored and self.job.prompt_logprobs is not None:
            self.job.prompt_logprobs += self.job.token_logprobs(scored.on_host(slice(count)))
        self.tokens_done += count
        return length

    def _encode_source(self) -> int:
        """All at once, since each of its tokens sees all the others."""
        count = self.job.source_length
        self.tokens_done = count
        length = round_length(count, self.job.config.context, SHORTEST_SOURCE)
        ids, positions = np.full((2, 1, length), PADDING, np.int32)
        ids[0, :count] = self.job.ids[:count]
        positions[0, :count] = range(count)
        empty_target = np.full((1, 1), PADDING, np.int32)
        chunk = Tokens(empty_target, empty_target, source=Tokens(ids, positions))
        self.cache, _ = self.programs.prefill(self.cache, chunk, None)
        return length
