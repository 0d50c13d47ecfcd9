"""The server's life: listen, step the engine, and shut down."""

import asyncio
import logging
import socket
import threading
import time
import traceback
from collections.abc import Coroutine
from typing import Any

from aiohttp import web

from quillax.common.console import log
from quillax.errors import InputError, is_out_of_memory
from quillax.language_model import LanguageModel
from quillax.serve.guard import Refusal
from quillax.serve.options import ServeOptions
from quillax.serve.routes import Routes

SECONDS_TO_FINISH = 5.0

# aiohttp logs a traceback for each malformed request, which can quote an API key.
_SILENT = logging.Logger("quillax.http", logging.CRITICAL + 1)


class Server:
    """HTTP runs in a thread of its own, and the engine on the thread that calls `run`."""

    def __init__(self, model: LanguageModel, options: ServeOptions = ServeOptions()) -> None:  # noqa: B008
        """Takes the port at once, so that a busy one is refused before the weights are read."""
        model.config.model.require("Serving", "decoder")
        self.model, self._wake, self._stopping = model, threading.Event(), False
        self._routes, self._loop = Routes(model, options, self._wake), asyncio.new_event_loop()
        try:
            self._socket = _listener(options.host, options.port)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot listen on {options.host} port {options.port}: {error}. "
                "Choose another --host or --port."
            ) from None
        host = f"[{options.host}]" if ":" in options.host else options.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"

    def run(self) -> None:
        """Serve until `stop`, Ctrl-C or SIGTERM. Running requests get a few seconds to finish."""
        self.model.generate([[0] * min(8, self.model.context - 1)], max_tokens=1)  # Compiles.
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        runner = self._call(self._listen())
        log.info(f"Serving {self._routes.name} at {self.url}")
        try:
            while not self._stopping:
                if not self._step():
                    self._wake.wait(0.5)
                    self._wake.clear()
        finally:
            self._routes.is_closing, deadline = True, time.monotonic() + SECONDS_TO_FINISH
            while time.monotonic() < deadline and self._step():
                pass
            self._call(self._fail_all(Refusal(503, "The server is shutting down.")))
            self._call(runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def _step(self) -> bool:
        """Returns whether there was work."""
        engine = self.model.engine
        if not (engine.waiting or engine.running):
            return False
        try:
            engine.step()
        except Exception as error:
            log.error(traceback.format_exc())
            cause = "ran out of memory" if is_out_of_memory(error) else "failed"
            self._call(self._fail_all(Refusal(500, f"The model {cause} while generating.")))
        return True

    def _call[Result](self, work: Coroutine[Any, Any, Result]) -> Result:
        """Run a coroutine on the HTTP thread, and wait for it."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _fail_all(self, refusal: Refusal) -> None:
        self._routes.fail_all(refusal)

    async def _listen(self) -> web.AppRunner:
        runner = web.AppRunner(
            self._routes.application(),
            handler_cancellation=True,
            shutdown_timeout=1,
            access_log=None,
            logger=_SILENT,
        )
        await runner.setup()
        await web.SockSite(runner, self._socket).start()
        return runner


def _listener(host: str, port: int) -> socket.socket:
    return socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )
