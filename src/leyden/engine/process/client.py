"""The server's handle on an engine that runs in its own process, so that HTTP never stalls a step."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from typing import Any

from leyden.child_process import ChannelClosedError, ChildProcess
from leyden.engine.process.messages import Beat, Cancel
from leyden.engine.types import EngineInfo, EngineOptions, Failure, Load, LookAhead, Output, Request, Token
from leyden.errors import EngineError, LeydenError, UnavailableError

WORKER = "leyden.engine.process.worker"
SILENT_SECONDS = 40  # after which an engine counts as stopped
_EXIT_SECONDS = 120  # to finish a step and save


class EngineProcess:
    """The process starts at once, and imports its code. `load_model` gives it a model, and `ready` waits for that."""

    info: EngineInfo

    def __init__(self) -> None:
        self._child = ChildProcess(WORKER)
        self._queues: dict[int, asyncio.Queue[Output | UnavailableError]] = {}
        self._last_heard = time.monotonic()
        self._cut_off: str | None = None
        self.failure: str | None = None
        self.load = Load()

    @property
    def trouble(self) -> str | None:
        """Why it cannot answer now."""
        return self.failure or self.load.failure or self._cut_off or self._silence()

    @property
    def state(self) -> str:
        return "failed" if self.trouble else "loaded"

    @property
    def pid(self) -> int:
        return self._child.pid

    def load_model(self, folder: Path, options: EngineOptions) -> None:
        with suppress(ChannelClosedError):  # `ready` then says how it ended
            self._child.channel.send((folder, options))

    async def ready(self) -> None:
        self._channel = await self._child.open_async_channel()
        message = await self._receive()
        if isinstance(message, LeydenError):
            raise message
        self.info = message

    async def run(self) -> None:
        """Hands the engine's outputs to their requests. It returns only if the process dies."""
        try:
            while True:
                message = await self._receive()
                if isinstance(message, Beat):
                    continue
                outputs, self.load = message
                for output in outputs:
                    if queue := self._queues.get(output.request):
                        queue.put_nowait(output)
        except EngineError as error:
            self.failure = str(error)
            for request, queue in self._queues.items():
                queue.put_nowait(Failure(request, self.failure))

    async def generate(self, request: Request) -> AsyncGenerator[Token, None]:
        """For a prompt that `info.check` has passed. Closing the generator cancels the request."""
        if self.failure:
            raise EngineError(self.failure)
        self.require_available()
        queue = self._queues[request.id] = asyncio.Queue()
        self._send(request)
        try:
            while True:
                output = await queue.get()
                if isinstance(output, UnavailableError):
                    raise output
                if isinstance(output, Failure):
                    raise output.error()
                yield output
                if output.finish:
                    return
        finally:
            del self._queues[request.id]
            self._send(Cancel(request.id))

    def require_available(self) -> None:
        if reason := self._cut_off or self._silence():
            raise UnavailableError(reason)

    def cut_off(self, reason: str) -> None:
        """Fails the requests that are under way, and all later ones."""
        self._cut_off = reason
        for queue in self._queues.values():
            queue.put_nowait(UnavailableError(reason))

    def look_ahead(self, guess: LookAhead) -> None:
        self._send(guess)

    def close(self) -> None:
        loaded = hasattr(self, "info")  # until then it has nothing to save, and does not listen
        self._child.close(_EXIT_SECONDS if loaded and not self._silence() else 0)

    async def aclose(self) -> None:
        """As `close`, for an event loop that goes on afterwards."""
        await asyncio.to_thread(self.close)
        if hasattr(self, "_channel"):
            self._channel.close()

    def _silence(self) -> str | None:
        seconds = time.monotonic() - self._last_heard
        return f"The engine has made no progress for {seconds:.0f} seconds." if seconds > SILENT_SECONDS else None

    def _send(self, message: object) -> None:
        if not self.failure:
            self._channel.send(message)

    async def _receive(self) -> Any:
        try:
            message = await self._channel.receive()
        except ChannelClosedError:
            status = await asyncio.to_thread(self._child.wait)
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            raise EngineError(f"The engine's process {how}.") from None
        self._last_heard = time.monotonic()
        return message
