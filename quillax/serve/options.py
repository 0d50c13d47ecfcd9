"""Where a server listens, and its limits. This module does not import JAX."""

import contextlib
import ipaddress
import re
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from quillax.config.settings import Count, Settings, setting
from quillax.errors import InputError

KEY_VARIABLE = "QUILLAX_API_KEY"


@dataclass(frozen=True, repr=False)
class ServeOptions(Settings):
    """Where to listen, and how much to take."""

    host: str = setting("127.0.0.1", "Any address but this machine's own needs an API key.")
    port: Annotated[int, Meta(ge=0, le=65_535)] = setting(8000, "0 takes a free one.")
    api_key: str | None = setting(
        None, f"What clients must send. Set {KEY_VARIABLE} to keep it out of process lists."
    )
    name: str | None = setting(None, "The model's name in the API. By default, its folder's.")
    max_queue: Count = setting(256, "Most completions that are waiting or running. Past it, 429.")
    max_body_bytes: Count = setting(2**22, "Largest request. Past it, 413.")

    def validate(self) -> None:
        key = self.api_key
        if key is not None and not (key.isascii() and re.fullmatch(r"\S+", key)):
            raise InputError("api-key must be ASCII, with no blanks, and not empty.")
        if not self.api_key and not is_loopback(self.host):
            raise InputError(
                f"Other machines can reach host {self.host!r}, so it needs a key. "
                f"Give --api-key, or set {KEY_VARIABLE}."
            )


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"
