"""What each path answers."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import re
import threading
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import msgspec
from aiohttp import web

from quillax.generate.job import Job, Update
from quillax.language_model import LanguageModel
from quillax.serve import replies, requests
from quillax.serve.guard import Refusal, guard
from quillax.serve.options import ServeOptions
from quillax.serve.replies import Choice, Json
from quillax.serve.requests import CompletionRequest

Inbox = asyncio.Queue[tuple[int, Update] | Refusal]


class Routes:
    """Runs on the event loop. It hands jobs to the engine, which another thread steps."""

    def __init__(self, model: LanguageModel, options: ServeOptions, wake: threading.Event) -> None:
        self.model, self.options, self._wake = model, options, wake
        self.name, self._started = options.name or model.name, int(time.time())
        self.is_closing = False
        self._open: dict[Inbox, list[Job]] = {}

    def application(self) -> web.Application:
        limit = self.options.max_body_bytes
        app = web.Application(middlewares=[guard(self.options)], client_max_size=limit)
        app.router.add_get("/", _page)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._one_model)
        app.router.add_post("/v1/completions", functools.partial(self._complete, is_chat=False))
        app.router.add_post("/v1/chat/completions", functools.partial(self._complete, is_chat=True))
        return app

    def fail_all(self, refusal: Refusal) -> None:
        for inbox, jobs in self._open.items():
            for job in jobs:
                job.is_cancelled = True
            inbox.put_nowait(refusal)

    async def _health(self, _: web.Request) -> web.Response:
        return _json({"status": "ok", "completions": self._open_jobs()})

    async def _models(self, _: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def _one_model(self, request: web.Request) -> web.Response:
        if request.match_info["name"] != self.name:
            raise Refusal(404, f"The model here is {self.name}.", "model_not_found")
        return _json(self._model_card())

    def _model_card(self) -> Json:
        has_template = bool(self.model.tokenizer.usage.chat_template)
        card = {"id": self.name, "object": "model", "created": self._started, "owned_by": "quillax"}
        return card | {"context": self.model.context, "chat": has_template}

    def _open_jobs(self) -> int:
        return sum(map(len, self._open.values()))

    def _check_room(self, jobs: int) -> None:
        if self.is_closing:
            raise Refusal(503, "The server is shutting down.")
        if self._open_jobs() + jobs > self.options.max_queue:
            raise Refusal(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")

    async def _complete(self, request: web.Request, is_chat: bool) -> web.StreamResponse:
        self._check_room(1)
        body, most = await request.read(), self.options.max_queue
        parsed = await asyncio.to_thread(requests.parse, body, self.model, most, is_chat=is_chat)
        head = replies.envelope(parsed, self.name)
        with self._running(parsed) as (inbox, jobs):
            choices = [Choice(parsed, index, job) for index, job in enumerate(jobs)]
            updates = _updates(inbox, len(jobs))
            if parsed.stream:
                return await _server_sent_events(request, _chunks(parsed, head, choices, updates))
            parts: list[list[Update]] = [[] for _ in jobs]
            async for index, update in updates:
                parts[index].append(update)
            finished = [each.to_json(replies.joined(parts[each.index])) for each in choices]
            return _json(head | {"choices": finished, "usage": replies.usage(parsed, jobs)})

    @contextlib.contextmanager
    def _running(self, parsed: CompletionRequest) -> Iterator[tuple[Inbox, list[Job]]]:
        """The request's jobs. However it ends, even by the client hanging up, they end too."""
        model, sampling, loop = self.model, parsed.sampling, asyncio.get_running_loop()
        self._check_room(len(parsed.prompts) * sampling.n)
        inbox: Inbox = asyncio.Queue()

        def deliver(index: int, update: Update) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, (index, update))

        self._open[inbox] = jobs = [
            Job(
                model.tokenizer,
                model.config.model,
                prompt,
                sampling,
                sample,
                functools.partial(deliver, number * sampling.n + sample),
                scores_prompt=parsed.echo and sampling.logprobs is not None,
            )
            for number, prompt in enumerate(parsed.prompts)
            for sample in range(sampling.n)
        ]
        model.engine.waiting.extend(jobs)
        self._wake.set()
        try:
            yield inbox, jobs
        finally:
            for job in self._open.pop(inbox):
                job.is_cancelled = True


async def _updates(inbox: Inbox, unfinished: int) -> AsyncIterator[tuple[int, Update]]:
    while unfinished:
        if isinstance(item := await inbox.get(), Refusal):
            raise item
        index, update = item
        if update.finish_reason is not None:
            unfinished -= 1
        yield index, update


async def _chunks(
    parsed: CompletionRequest,
    head: Json,
    choices: list[Choice],
    updates: AsyncIterator[tuple[int, Update]],
) -> AsyncIterator[Json]:
    async for index, update in updates:
        yield head | {"choices": [choices[index].to_json(update)]}
    if parsed.include_usage:
        jobs = [choice.job for choice in choices]
        yield head | {"choices": [], "usage": replies.usage(parsed, jobs)}


async def _server_sent_events(
    request: web.Request, chunks: AsyncIterator[Json]
) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)

    async def send(event: Json) -> None:
        await response.write(b"data: " + msgspec.json.encode(event) + b"\n\n")

    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        try:
            async for chunk in chunks:
                await send(chunk)
        except Refusal as refusal:
            await send(refusal.body())
        await response.write_eof(b"data: [DONE]\n\n")
    return response


def _json(content: Json) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


async def _page(_: web.Request) -> web.Response:
    page = Path(__file__).with_name("page.html").read_text("utf-8")
    allowed = [
        f"{kind}-src 'sha256-{_base64_sha256(code)}'"
        for kind, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    ]
    policy = ["default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'", *allowed]
    headers = {"Content-Security-Policy": "; ".join(policy)}
    return web.Response(text=page, content_type="text/html", headers=headers)


def _base64_sha256(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
