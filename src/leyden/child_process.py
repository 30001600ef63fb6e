"""A module of this package run as a child process, and the pickled messages between it and its parent.

The child is started as `python -P -m MODULE FD`, where FD is its end of a private socket pair. multiprocessing's own
ways to start one do not suit: `fork` is unsafe beside threads, and `spawn` imports the user's `__main__` again.
A child learns that its parent has gone, however that happened, from `ChannelClosedError`.
"""

import asyncio
import os
import pickle
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

# A `Connection` puts a message's size before it: in four bytes, or as -1 and then in eight. It has no asyncio form,
# and calling it from a thread would add a wake-up to every token, so `AsyncChannel` reads and writes the same.
_SIZE = struct.Struct("!i")
_LONG_SIZE = struct.Struct("!Q")
_LONG_SIZE_FOLLOWS = -1


class ChannelClosedError(Exception):
    """The other process has ended, or hung up."""


class Channel:
    """One end of the socket pair. Its calls block."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise ChannelClosedError from None

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise ChannelClosedError from None

    def poll(self, timeout: float | None = 0) -> bool:
        """Whether a message or the channel's end arrives within `timeout` seconds. None waits for either."""
        return self._connection.poll(timeout)


class AsyncChannel:
    """The parent's end, for an event loop, which it never blocks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: object) -> None:
        """Buffers what the child is not ready to read, so the two cannot deadlock by sending at once."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._writer.write(_SIZE.pack(_LONG_SIZE_FOLLOWS) + _LONG_SIZE.pack(len(body)) + body)

    async def receive(self) -> Any:
        try:
            (size,) = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
            if size == _LONG_SIZE_FOLLOWS:
                (size,) = _LONG_SIZE.unpack(await self._reader.readexactly(_LONG_SIZE.size))
            body = await self._reader.readexactly(size)
        except (EOFError, ConnectionError):
            raise ChannelClosedError from None
        return pickle.loads(body)

    def close(self) -> None:
        self._writer.transport.abort()


class ChildProcess:
    """It starts at once. `quiet` discards its output; `own_group` keeps the terminal's signals from it."""

    def __init__(self, module: str, *, quiet: bool = False, own_group: bool = False) -> None:
        self._connection, childs_end = Pipe()
        self.channel = Channel(self._connection)
        output = subprocess.DEVNULL if quiet else None
        with childs_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(childs_end.fileno())],
                pass_fds=[childs_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0 if own_group else None,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    async def open_async_channel(self) -> AsyncChannel:
        """It takes the place of `channel`, which must not be used afterwards."""
        return AsyncChannel(*await asyncio.open_connection(sock=self._socket()))

    def wait(self) -> int:
        """Its exit status, or minus the signal that ended it."""
        return self._process.wait()

    def close(self, grace_seconds: float = 0) -> None:
        """Hangs up, and kills the child unless it ends by itself within `grace_seconds`."""
        try:
            if grace_seconds:
                with suppress(OSError, subprocess.TimeoutExpired), self._socket() as ours:
                    ours.shutdown(socket.SHUT_RDWR)  # closing is not enough while an `AsyncChannel` has a copy
                    self._process.wait(grace_seconds)
        finally:
            self._process.kill()
            self._process.wait()
            self._connection.close()

    def _socket(self) -> socket.socket:
        return socket.socket(fileno=os.dup(self._connection.fileno()))


def channel_to_parent() -> Channel:
    """For the module that a `ChildProcess` runs."""
    return Channel(Connection(int(sys.argv[1])))
