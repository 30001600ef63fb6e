"""An HTTP server's life: bind, serve, and stop."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from leyden.errors import LeydenError
from leyden.server.door.access import Access
from leyden.server.door.connections import Connection, most_connections
from leyden.server.door.throttle import Throttle

DRAIN_SECONDS = 60
_LAST_WORDS_SECONDS = 2  # for the errors of requests that are cut off to reach their clients
_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 16  # or a flood would take all descriptors before the first connection is counted
_NOISY_LOGS = ("leyden.server.errors", "leyden.server.door.connections", "uvicorn.error")


def listen(host: str, port: int, access: Access) -> socket.socket:
    if not (access.loopback or access.callers):
        raise LeydenError(f"--host {host} is not a loopback address, so it needs --api-key-file.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except UnicodeError:
        raise LeydenError(f"--host {host!r} is not an address.") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such address"
        raise LeydenError(f"Cannot listen on {host} port {port}: {reason}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    """A signal lets open requests finish. After `DRAIN_SECONDS`, or a second Ctrl-C, `cut_off` is told to fail them."""

    def __init__(self, app: ASGIApp, replies: int, cut_off: Callable[[str], None]) -> None:
        class LimitedConnection(Connection):
            most = most_connections(replies)

        config = uvicorn.Config(
            app, http=LimitedConnection, ws="none", lifespan="off", backlog=_ACCEPTED_AT_ONCE,
            log_config=None, access_log=False, proxy_headers=False,
        )  # fmt: skip
        super().__init__(config)
        self._cut_off = cut_off
        self._hurried = False
        for name in _NOISY_LOGS:
            logging.getLogger(name).addFilter(Throttle())
        # They stay after uvicorn has put its own back, since the defaults would skip the engine's exit.
        signal.signal(signal.SIGTERM, self.handle_exit)
        signal.signal(signal.SIGINT, self.handle_exit)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurried |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)  # asyncio has one number for this and for how many it accepts at once
        self._watching = asyncio.create_task(self._enforce_deadlines())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(self._cut_off_in_time())
        await super().shutdown(sockets)
        draining.cancel()
        self._watching.cancel()

    def _connections(self) -> list[Connection]:
        return list(cast(set[Connection], self.server_state.connections))

    async def _enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(1)
            for connection in self._connections():
                connection.enforce_deadlines()

    async def _cut_off_in_time(self) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        while not self._hurried and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        self._cut_off("The server is shutting down.")
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in self._connections():
            connection.drop("the server is shutting down")
