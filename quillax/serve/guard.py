"""Who may use the server, and errors in OpenAI's shape."""

import hmac
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from quillax.common.console import log
from quillax.errors import InputError
from quillax.serve.options import ServeOptions, is_loopback

_OPEN_PATHS = ("/", "/health")


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def guard(options: ServeOptions) -> Middleware:
    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _check_caller(request, options)
            return await handler(request)
        except Refusal as error:
            refusal = error
        except InputError as error:
            refusal = Refusal(400, str(error))
        except web.HTTPException as error:
            refusal = Refusal(error.status, error.text or error.reason)
        except web.RequestPayloadError:
            refusal = Refusal(400, "The request's body cannot be read.")
        except Exception:
            log.exception("A request failed.")
            refusal = Refusal(500, "The server failed on this request.")
        headers = {"Retry-After": "1"} if refusal.status == 429 else {}
        return web.json_response(refusal.body(), status=refusal.status, headers=headers)

    return guarded


def _check_caller(request: web.Request, options: ServeOptions) -> None:
    if options.api_key:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode(errors="replace"), options.api_key.encode())
        if not (matches and scheme.lower() == "bearer") and request.path not in _OPEN_PATHS:
            raise Refusal(401, "The API key is missing or wrong.", "invalid_api_key")
        return
    # A site can point its own name at 127.0.0.1, which would make it this server's origin.
    host = request.headers.get("Host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(name):
        raise Refusal(403, "Without an API key, this server answers only to localhost.")
    # Browsers name the page behind every request that could start work.
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        raise Refusal(403, "Other websites may not use this server.")
