"""Chunked prefill: running a prompt through the model, into a cache of its own."""

import numpy as np

from quillax.batch import PADDING, Tokens
from quillax.data.batching.packing import round_length
from quillax.generate.caches import SLACK
from quillax.generate.job import Job
from quillax.generate.programs import Programs
from quillax.model import Cache

CHUNK_LENGTHS, SHORTEST_SOURCE = (16, 64, SLACK), 32


class Prefill:
    """Covers all but the job's last token, which is the input of the first decode step."""

    def __init__(
        self, programs: Programs, job: Job, cache: Cache | None = None, known: int = 0
    ) -> None:
        """The first `known` tokens are already in `cache`."""
        self.programs, self.job, self.done = programs, job, known
        self.cache = cache or programs.caches.empty(1, programs.caches.length_for(len(job.ids)))
        self._scores = job.prompt_logprobs == []

    @property
    def left(self) -> int:
        return len(self.job.ids) - 1 - self.done

    def advance(self) -> int:
        """Prefill one chunk, and return its length."""
        if self.job.source_length:
            return self._encode_source()
        # A chunk may be up to a third padding, since a pass has a cost however short it is.
        length = max(n for n in CHUNK_LENGTHS if n <= max(CHUNK_LENGTHS[0], 1.5 * self.left))
        count, ids = min(length, self.left), self.job.ids[self.done : self.done + length + 1]
        chunk = np.full((3, 1, length), PADDING, np.int32)
        chunk[:, 0, :count] = ids[:count], range(self.done, self.done + count), ids[1 : count + 1]
        targets = chunk[2, 0] if self._scores else None
        self.cache, scored = self.programs.prefill(self.cache, Tokens(*chunk[:2]), targets)
        if scored and self.job.prompt_logprobs is not None:
            self.job.prompt_logprobs += self.job.listed(scored.part(slice(count)))
        self.done += count
        return length

    def _encode_source(self) -> int:
        """All at once, since each of its tokens sees all the others."""
        count = self.done = self.job.source_length
        length = round_length(count, self.job.model.context, SHORTEST_SOURCE)
        source = np.full((2, 1, length), PADDING, np.int32)
        source[:, 0, :count] = self.job.ids[:count], range(count)
        nothing = np.full((1, 1), PADDING, np.int32)
        chunk = Tokens(nothing, nothing, source=Tokens(*source))
        self.cache, _ = self.programs.prefill(self.cache, chunk, None)
        return length
