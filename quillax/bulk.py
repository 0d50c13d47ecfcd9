"""Completing a whole file of prompts, or embedding one of texts, in order."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from quillax.common.console import log, progress
from quillax.common.files import PathLike, writing
from quillax.common.text import described, read_records
from quillax.errors import InputError
from quillax.generate.options import Completion, Sampling
from quillax.generate.prompt_files import can_be_read_twice, read_prompts, resumed_output

if TYPE_CHECKING:
    import numpy as np

    from quillax.language_model import LanguageModel

TEXTS_AT_ONCE = 2**14


def complete_file(
    model: "LanguageModel", prompts: PathLike, sampling: Sampling, output: PathLike | None = None
) -> Iterator[Completion]:
    """Yield each new completion. With `output`, add it there too, and skip those it has."""

    def encoded() -> Iterator[list[int]]:
        for place, prompt in read_prompts(prompts):
            try:
                yield (
                    model.prompt_ids(prompt) if isinstance(prompt, str) else model.chat_ids(prompt)
                )
            except InputError as error:
                raise InputError(f"{place}: {error}") from None

    if not can_be_read_twice(prompts):
        if output is not None:
            raise InputError("An output file can be resumed only if the input is a file too.")
        yield from model.complete((ids, sampling) for ids in encoded())
        return

    # A first pass finds any bad line before the work starts.
    total, digest = 0, hashlib.sha256()
    for ids in encoded():
        total += sampling.n
        digest.update(msgspec.json.encode(ids))

    with contextlib.ExitStack() as stack:
        file, done = None, 0
        if output is not None:
            identity = f"{model.identity} {sampling} {digest.hexdigest()}"
            file, done = stack.enter_context(resumed_output(output, identity))
        if done:
            log.info(f"{done:,} of {total:,} completions are already in {output}.")
        report = stack.enter_context(progress("generating", total))
        prompts_done, samples_done = divmod(done, sampling.n)
        requests = ((ids, sampling) for ids in itertools.islice(encoded(), prompts_done, None))
        for completion in itertools.islice(model.complete(requests), samples_done, None):
            if file:
                with writing(str(output), "Run the same command again to carry on."):
                    file.write(msgspec.json.encode(completion) + b"\n")
                    file.flush()
            done += 1
            report(done, f"{done:,}/{total:,}")
            yield completion


def embed_file(model: "LanguageModel", texts: PathLike) -> Iterator["np.ndarray"]:
    def encoded() -> Iterator[list[int]]:
        for place, record in read_records(texts):
            text = record.get("text", record.get("prompt")) if isinstance(record, dict) else None
            if not isinstance(text, str):
                raise InputError(
                    f'{place}: expected {{"text": "..."}}, but found {described(record)}.'
                )
            ids = model.prompt_ids(text, limited=False)
            if not 1 <= len(ids) <= model.context:
                raise InputError(
                    f"{place} has {len(ids):,} tokens, but must have from 1 to {model.context:,}."
                )
            yield ids

    for batch in itertools.batched(encoded(), TEXTS_AT_ONCE, strict=False):
        yield from model.embed(batch)
