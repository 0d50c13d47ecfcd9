"""Beam search, which stops by the same rule as transformers' default."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from quillax.data.tokenizer import to_utf8
from quillax.generate.job import Job
from quillax.generate.options import Completion, Sampling
from quillax.generate.prefill import Prefill
from quillax.generate.programs import Programs, Scored
from quillax.generate.slots import rows_for


class _Beam(NamedTuple):
    logprob: float
    ids: list[int]
    parent: int = 0


def search(programs: Programs, prompt: Sequence[int], options: Sampling) -> list[Completion]:
    """The `n` best completions. A score is the log-probability over the new tokens' count,
    the end token included, to the power `length_penalty`."""
    tokenizer, caches, width = programs.tokenizer, programs.caches, options.beams or 1
    job = Job(tokenizer, programs.context, prompt, options)
    ends = () if options.ignore_eos else tokenizer.stop_ids
    stops = [to_utf8(stop) for stop in options.stop]

    def is_finished(ids: list[int]) -> bool:
        text = tokenizer.decode_bytes(ids) if stops else b""
        return len(ids) == job.remaining or ids[-1] in ends or any(s in text for s in stops)

    def score(beam: _Beam) -> float:
        return beam.logprob / max(1, len(beam.ids)) ** options.length_penalty

    prefill = Prefill(programs, job)
    while prefill.left:
        prefill.advance()
    length = caches.length_for(job.end)
    cache = caches.copied(prefill.cache, 0, prefill.done, caches.empty(width, length), 0)
    rows, banned = rows_for([job] * width, length), ~np.asarray(programs.vocabulary.allowed)

    beams, finished = [_Beam(0.0, [])], [_Beam(0.0, [])] * options.n * (not job.remaining)
    for made in range(job.remaining):
        seated = beams + beams[:1] * (width - len(beams))
        rows.history[:, len(job.ids) : len(job.ids) + made] = [beam.ids for beam in seated]
        parents = np.array([beam.parent for beam in seated], np.int32)
        position = len(job.ids) + made - 1
        cache, logprobs = programs.beam_step(cache, parents, rows.history, position, rows.penalties)

        so_far = np.array([beam.logprob for beam in beams], np.float32)
        totals = np.asarray(logprobs)[: len(beams)] + so_far[:, None]
        totals[:, banned] = -np.inf
        candidates = [
            _Beam(float(totals[parent, token]), [*beams[parent].ids, token], parent)
            for parent, token in _best(totals, width * max(2, 1 + len(ends)))
        ]
        finished += [beam for beam in candidates[:width] if is_finished(beam.ids)]
        finished = sorted(finished, key=score, reverse=True)[:width]
        beams = [beam for beam in candidates if not is_finished(beam.ids)][:width]
        if not beams or (len(finished) == width and score(beams[0]) <= score(finished[-1])):
            break
    return [_completion(job, beam, score(beam)) for beam in finished[: options.n]]


def _best(totals: np.ndarray, count: int) -> list[tuple[int, int]]:
    """The rows and columns of the largest finite values, largest first."""
    flat = totals.ravel()
    top = np.argpartition(-flat, min(count, len(flat)) - 1)[:count]
    top = top[np.lexsort((top, -flat[top]))]
    return [divmod(int(at), totals.shape[1]) for at in top if flat[at] > -np.inf]


def _completion(like: Job, beam: _Beam, score: float) -> Completion:
    job = Job(like.tokenizer, like.end, like.ids, like.sampling)
    job.take(Scored(*[np.array(beam.ids, int)] * 4))  # type: ignore[arg-type]
    return msgspec.structs.replace(job.completion(), score=score)
