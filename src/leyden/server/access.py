"""Who may talk to the server: programs with its key, if it has one, and no web page that was not named."""

import hmac
import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from leyden.errors import LeydenError
from leyden.server.errors import Fault


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


@dataclass(frozen=True)
class Access:
    loopback: bool  # the server listens on nothing else
    key: str | None = field(repr=False)
    origins: tuple[str, ...]

    @classmethod
    def of(cls, host: str, key: str | None, origins: Iterable[str]) -> Self:
        origins = tuple(origin.lower().removesuffix("/") for origin in origins)
        for origin in origins:
            if origin != "*" and not (_host_of(origin) and origin.count("/") == 2):
                raise LeydenError(f"--allow-origin {origin} is not of the form https://example.org:3000, nor *.")
        return cls(_is_loopback(host), key, origins)

    def check_origin(self, headers: Headers) -> Fault | None:
        """A page can send to a loopback port, directly (Origin shows it) or by rebinding its name (Host does)."""
        host = headers.get("host", "localhost").lower()
        name = _host_of(f"//{host}")
        host_is_known = _is_loopback(name) or (name and name in map(_host_of, self.origins))
        if self.loopback and not host_is_known:
            return Fault(403, "The Host header must name localhost, a loopback address or a host of --allow-origin.")
        origin = headers.get("origin", "").lower()
        origin_is_allowed = origin == f"http://{host}" or origin in self.origins or "*" in self.origins
        if origin and not origin_is_allowed:
            return Fault(403, "This web page's Origin may not use the server; --allow-origin would let it.")
        return None

    def check_key(self, headers: Headers) -> Fault | None:
        if self.key is None:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for given in (bearer, headers.get("x-api-key", "")):
            if hmac.compare_digest(self.key.encode(), given.encode("latin-1")):
                return None
        message = "The API key is missing or wrong; send it as `Authorization: Bearer` or `x-api-key`."
        return Fault(401, message, code="invalid_api_key")

    def around(self, app: ASGIApp) -> ASGIApp:
        """A browser's preflight carries no key, so it is answered between the two checks."""

        async def with_key(scope: Scope, receive: Receive, send: Send) -> None:
            fault = self.check_key(Headers(scope=scope)) if scope["path"] != "/health" else None
            respond = fault.response(scope["path"], {"WWW-Authenticate": "Bearer"}) if fault else app
            await respond(scope, receive, send)

        with_cors = CORSMiddleware(with_key, self.origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            fault = self.check_origin(Headers(scope=scope))
            respond = fault.response(scope["path"]) if fault else with_cors
            await respond(scope, receive, send)

        return guarded
