"""Where a server is, and how to address it."""

import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from leyden.client.reply import Json
from leyden.errors import LeydenError

SILENCE_SECONDS = 3600.0


@dataclass(frozen=True)
class Target:
    url: str  # as `base_url` gives it
    model: str | None = None
    key: str | None = field(default=None, repr=False)
    extra: Json = field(default_factory=dict)  # laid over every body
    silence: float = SILENCE_SECONDS  # the longest wait for a reply's next byte


def base_url(given: str) -> str:
    """People paste an address with or without its scheme, its /v1 or its whole route."""
    try:
        parts = urlsplit(given.strip() if "://" in given else f"http://{given.strip()}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc
    except ValueError:
        valid = False
    if not valid:
        raise LeydenError(f"{given!r} is not an address such as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query:
        raise LeydenError("An address may hold no password and no query. A key belongs in a key file.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
