"""Who may talk to the server: programs with one of its keys, if it has any, and no web page that was not named."""

import hashlib
import ipaddress
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from leyden.errors import LeydenError
from leyden.server.errors import Fault
from leyden.server.page import PAGE_PATHS

_ORIGIN = re.compile(r"\*|[a-z*][a-z0-9+.*-]*://[^/\s]+")
_OPEN_PATHS = {"/health", *PAGE_PATHS}  # the page is the same for everyone, and asks for the key itself
_FOREIGN_HOST = "The Host header must name localhost, a loopback address or a host of --allow-origin."
_FOREIGN_PAGE = "This web page's Origin may not use the server; --allow-origin would let it."
_WRONG_KEY = "The API key is missing or wrong; send it as `Authorization: Bearer` or `x-api-key`."


@dataclass(frozen=True)
class Caller:
    name: str = ""  # of its key
    digest: str = field(default="", repr=False)  # of its key. Callers with different ones share nothing


def caller_of(scope: Scope) -> Caller:
    """For a request that `Access.around` has let in."""
    caller: Caller = scope["caller"]
    return caller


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


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode("latin-1")).hexdigest()


def _as_regex(origin: str) -> str:
    """A star stands for any part of a scheme, a host or a port; alone, for any origin."""
    return ".*" if origin == "*" else "[^/]*".join(map(re.escape, origin.split("*")))


@dataclass(frozen=True)
class Access:
    loopback: bool  # the server listens on nothing else
    callers: Mapping[str, Caller] = field(repr=False)  # by the key's digest, so that timing tells nothing of a key
    origins: re.Pattern[str]
    hosts: frozenset[str]

    @classmethod
    def of(cls, host: str, keys: Mapping[str, str], origins: Iterable[str]) -> Self:
        """`keys` are by their names."""
        origins = [origin.lower().removesuffix("/") for origin in origins]
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                raise LeydenError(f"--allow-origin {origin} is not of the form https://example.org:3000, nor *.")
        callers = {_digest(key): Caller(name, _digest(key)) for name, key in keys.items()}
        pattern = re.compile("|".join(map(_as_regex, origins)) or "(?!)")
        return cls(_is_loopback(host), callers, pattern, frozenset(filter(None, map(_host_of, origins))))

    def around(self, app: ASGIApp) -> ASGIApp:
        """A browser's preflight carries no key, so it is answered between the two checks."""

        async def with_key(scope: Scope, receive: Receive, send: Send) -> None:
            respond = app
            if scope["caller"] is None and scope["path"] not in _OPEN_PATHS:
                fault = Fault(401, _WRONG_KEY, code="invalid_api_key")
                respond = fault.response(scope, {"WWW-Authenticate": "Bearer"})
            await respond(scope, receive, send)

        with_cors = CORSMiddleware(
            with_key,
            allow_origin_regex=self.origins.pattern,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            headers = Headers(scope=scope)
            scope["caller"] = self._identify(headers)
            is_preflight = scope["method"] == "OPTIONS"  # its request will have to bring a key
            any_host = bool(self.callers) and (scope["caller"] is not None or is_preflight)
            reason = self._objection(headers, any_host)
            respond = Fault(403, reason).response(scope) if reason else with_cors
            await respond(scope, receive, send)

        return guarded

    def _identify(self, headers: Headers) -> Caller | None:
        if not self.callers:
            return Caller()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        return self.callers.get(_digest(bearer)) or self.callers.get(_digest(headers.get("x-api-key", "")))

    def _objection(self, headers: Headers, any_host: bool) -> str | None:
        """A page can send to a loopback port, directly (Origin shows it) or by rebinding its name (Host does).

        A page that rebinds its name has no key, so a request that has one may name any host.
        """
        host = headers.get("host", "localhost").lower()
        name = _host_of(f"//{host}")
        if self.loopback and not (any_host or _is_loopback(name) or name in self.hosts):
            return _FOREIGN_HOST
        origin = headers.get("origin", "").lower()
        if origin and origin != f"http://{host}" and not self.origins.fullmatch(origin):
            return _FOREIGN_PAGE
        return None
