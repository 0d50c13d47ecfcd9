"""Completions in the shapes of OpenAI's responses."""

import codecs
import time
import uuid
from collections.abc import Sequence
from typing import Any

from quillax.generate.job import Job, Update
from quillax.generate.options import TokenLogprob
from quillax.serve.requests import Asked

Json = dict[str, Any]


class Choice:
    """Words one job's updates. The first of them begins with the prompt, if that is echoed."""

    def __init__(self, asked: Asked, index: int, job: Job) -> None:
        self.asked, self.index, self.job = asked, index, job
        self._is_first, self._offset = True, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def worded(self, update: Update) -> Json:
        text, scored = update.text, list[Any](update.logprobs or [])
        is_first, self._is_first = self._is_first, False
        if is_first and self.asked.echo:
            prompt = self.job.ids[: self.job.prompt_length]
            text = self.job.tokenizer.decode(prompt) + text
            scored = [prompt[0], *(self.job.prompt_logprobs or []), *scored]
        result: Json = {"index": self.index, "finish_reason": update.finish_reason}
        wants_scores = self.asked.sampling.logprobs is not None
        if not self.asked.is_chat:
            return result | {
                "text": text,
                "logprobs": self._columns(scored) if wants_scores else None,
            }
        message = {"role": "assistant"} if is_first else {}
        return result | {
            "delta" if self.asked.stream else "message": message | {"content": text},
            "logprobs": {"content": [*map(self._entry, scored)]} if wants_scores else None,
        }

    def _columns(self, scored: Sequence[TokenLogprob | int]) -> Json:
        """A bare id is the prompt's first, which nothing predicts."""
        ids = [each if isinstance(each, int) else each.token_id for each in scored]
        known = [None if isinstance(each, int) else each for each in scored]
        offsets = []
        for token in ids:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self.job.tokenizer.decode_bytes([token])))
        return {
            "tokens": [*map(self._spelt, ids)],
            "token_logprobs": [each and each.logprob for each in known],
            "top_logprobs": [
                each
                and {self._spelt(id): p for id, p in [*each.top, (each.token_id, each.logprob)]}
                for each in known
            ],
            "text_offset": offsets,
        }

    def _entry(self, scored: TokenLogprob) -> Json:
        def described(token: int, logprob: float) -> Json:
            content = list(self.job.tokenizer.decode_bytes([token]))
            return {"token": self._spelt(token), "logprob": logprob, "bytes": content or None}

        top = [described(*each) for each in scored.top]
        return described(scored.token_id, scored.logprob) | {"top_logprobs": top}

    def _spelt(self, token: int) -> str:
        return self.job.tokenizer.spelling([token])


def joined(updates: Sequence[Update]) -> Update:
    return Update(
        "".join(update.text for update in updates),
        [token for update in updates for token in update.token_ids],
        [each for update in updates for each in update.logprobs or []],
        updates[-1].finish_reason,
    )


def envelope(asked: Asked, model_name: str) -> Json:
    kind = "chat.completion" + ".chunk" * asked.stream if asked.is_chat else "text_completion"
    return {
        "id": f"{'chat' * asked.is_chat}cmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model_name,
    }


def usage(asked: Asked, jobs: Sequence[Job]) -> Json:
    """A prompt counts once however many samples it has."""
    read = sum(job.prompt_length for job in jobs[:: asked.sampling.n])
    made = sum(len(job.completion().token_ids) for job in jobs)
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
