"""Deadlines for a connection's headers and sends, and a limit on connections. uvicorn has none of them."""

import asyncio
import logging
import resource
import socket
import time
from contextlib import suppress
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10
SEND_SECONDS = 20  # in which the client takes nothing of what is waiting for it
_LEAST_WANTED = 2048  # connections
_OWN_FILES = 128  # descriptors kept for all else, and for connections that are accepted but not yet counted
_UNSENT_BYTES = 128 << 10  # that the kernel may hold. It would take megabytes, and hide that the client has stopped
_REQUEST_CREDIT_SECONDS = 5  # one that has made a request is dropped later than one that has not
_FULL = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 5\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
log = logging.getLogger(__name__)


def most_connections(replies: int) -> int:
    """For a server that holds that many replies. It raises this process's limit on open files as far as is needed."""
    wanted = max(_LEAST_WANTED, 2 * replies)
    files = 2 * wanted + _OWN_FILES  # a router has two for each
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= files:
        return wanted
    with suppress(ValueError, OSError):
        raised = files if hard == resource.RLIM_INFINITY else min(files, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(8, (soft - _OWN_FILES) // 2)


class Connection(H11Protocol):
    """At the limit a new connection replaces the one that has kept the server waiting longest."""

    most = _LEAST_WANTED

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        now = time.monotonic()
        self._heard = now  # when it last sent anything
        self._ready_since = now  # for a request's headers
        self._taken = now  # when it last took anything, or had nothing to take
        self._unsent = 0
        with suppress(AttributeError, OSError):  # not every system has it
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        if len(self.connections) > self.most:
            self._make_room()

    def data_received(self, data: bytes) -> None:
        self._heard = time.monotonic()
        super().data_received(data)

    def resume_writing(self) -> None:
        self._taken = time.monotonic()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._ready_since = self._heard = time.monotonic()
        super().on_response_complete()

    def enforce_deadlines(self) -> None:
        """To be called about every second."""
        now = time.monotonic()
        unsent = self.transport.get_write_buffer_size()
        if unsent == 0 or unsent < self._unsent:
            self._taken = now
        self._unsent = unsent
        if unsent:
            self._ready_since = now
        if now - self._taken > SEND_SECONDS:
            self.drop(f"it has read nothing for {SEND_SECONDS} seconds")
        elif self._between_requests and now - self._ready_since > HEADER_SECONDS:
            self.drop(f"it has sent no whole request's headers in {HEADER_SECONDS} seconds")

    def drop(self, reason: str) -> None:
        log.warning("Closed a connection, since %s (%s)", reason, self.client[0] if self.client else "unknown")
        self.connections.discard(self)  # at once, since others may be made before its loss is reported
        self.transport.abort()

    @property
    def _between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _waited_for_since(self) -> float | None:
        """None if it is the client that waits."""
        if self.cycle is None:
            return self._ready_since
        if self.transport.get_write_buffer_size():
            return self._taken + _REQUEST_CREDIT_SECONDS
        if self._between_requests or self.cycle.more_body:
            return self._heard + _REQUEST_CREDIT_SECONDS
        return None

    def _make_room(self) -> None:
        others = cast(set[Connection], self.connections) - {self}
        waited_for: dict[Connection, Any] = {other: other._waited_for_since() for other in others}
        candidates = [other for other, since in waited_for.items() if since is not None]
        dropped = min(candidates, key=waited_for.__getitem__, default=self)
        if dropped is self:
            self.transport.write(_FULL)
        dropped.drop(f"the limit of {self.most:,} connections is reached")
