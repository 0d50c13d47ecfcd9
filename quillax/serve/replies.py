"""Completions in the shapes of OpenAI's responses."""

import codecs
import time
import uuid
from collections.abc import Sequence
from typing import Any

from quillax.generate.job import Job, Update
from quillax.generate.options import TokenLogprob
from quillax.serve.requests import CompletionRequest

Json = dict[str, Any]


class Choice:
    """Formats one job's updates as an entry of `choices`. With `echo`, the prompt comes first."""

    def __init__(self, request: CompletionRequest, index: int, job: Job) -> None:
        self.request, self.index, self.job = request, index, job
        self._is_first, self._offset = True, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def to_json(self, update: Update) -> Json:
        text = update.text
        scored: list[Any] = list(update.logprobs or [])
        is_first, self._is_first = self._is_first, False
        if is_first and self.request.echo:
            prompt = self.job.ids[: self.job.prompt_length]
            text = self.job.tokenizer.decode(prompt) + text
            scored = [prompt[0], *(self.job.prompt_logprobs or []), *scored]
        result: Json = {"index": self.index, "finish_reason": update.finish_reason}
        wants_logprobs = self.request.sampling.logprobs is not None
        if not self.request.is_chat:
            return result | {
                "text": text,
                "logprobs": self._completion_logprobs(scored) if wants_logprobs else None,
            }
        message = {"role": "assistant"} if is_first else {}
        return result | {
            "delta" if self.request.stream else "message": message | {"content": text},
            "logprobs": {"content": [*map(self._chat_logprob, scored)]} if wants_logprobs else None,
        }

    def _completion_logprobs(self, scored: Sequence[TokenLogprob | int]) -> Json:
        """The completions API's parallel lists. A bare id is the prompt's first, with no score."""
        ids = [each if isinstance(each, int) else each.token_id for each in scored]
        known = [None if isinstance(each, int) else each for each in scored]
        offsets = []
        for token in ids:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self.job.tokenizer.decode_bytes([token])))
        return {
            "tokens": [self._token_text(token) for token in ids],
            "token_logprobs": [each.logprob if each else None for each in known],
            "top_logprobs": [self._top_logprobs(each) if each else None for each in known],
            "text_offset": offsets,
        }

    def _top_logprobs(self, scored: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens, and the chosen one even if it is not among them."""
        tokens = [*scored.top, (scored.token_id, scored.logprob)]
        return {self._token_text(token): logprob for token, logprob in tokens}

    def _chat_logprob(self, scored: TokenLogprob) -> Json:
        def described(token: int, logprob: float) -> Json:
            content = list(self.job.tokenizer.decode_bytes([token]))
            return {"token": self._token_text(token), "logprob": logprob, "bytes": content or None}

        top = [described(*each) for each in scored.top]
        return described(scored.token_id, scored.logprob) | {"top_logprobs": top}

    def _token_text(self, token: int) -> str:
        return self.job.tokenizer.spelling([token])


def joined(updates: Sequence[Update]) -> Update:
    return Update(
        "".join(update.text for update in updates),
        [token for update in updates for token in update.token_ids],
        [each for update in updates for each in update.logprobs or []],
        updates[-1].finish_reason,
    )


def envelope(request: CompletionRequest, model_name: str) -> Json:
    """The fields that a response, or each of its chunks, has beside its choices."""
    if request.is_chat:
        id_prefix = "chatcmpl"
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
    else:
        id_prefix, kind = "cmpl", "text_completion"
    return {
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model_name,
    }


def usage(request: CompletionRequest, jobs: Sequence[Job]) -> Json:
    """A prompt counts once however many samples it has."""
    prompt_tokens = sum(job.prompt_length for job in jobs[:: request.sampling.n])
    completion_tokens = sum(len(job.completion().token_ids) for job in jobs)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
