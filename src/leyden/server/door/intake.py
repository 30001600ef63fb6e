"""From a request's first byte of body until it is ready for the engine: a deadline, and a bound on the memory."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import anyio
import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request

from leyden.errors import OverloadedError, UnavailableError

BODY_SECONDS = 25
MAX_BODY_BYTES = 32 << 20
_ALL_BODIES_BYTES = 128 << 20
_SMALL_BODY_BYTES = 1 << 20
_KEPT_FOR_SMALL_BYTES = 32 << 20
_STALLED_SECONDS = 1

T = TypeVar("T")


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    # Buffers that grow side by side leave gaps in the heap, as large as themselves.
    chunks: list[bytes] = field(default_factory=list)
    size: int = 0
    heard: float = field(default_factory=time.monotonic)
    complete: bool = False
    refusal: Exception | None = None


def _too_large() -> HTTPException:
    return HTTPException(413, f"The request's body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")


class Intake:
    """Used only on the event loop."""

    def __init__(self) -> None:
        self._uploads: set[_Upload] = set()
        self._held_bytes = 0
        # A thread for each request, so that none waits behind those that wait for a grammar. Connections bound them.
        self._threads = anyio.CapacityLimiter(math.inf)

    async def take(self, request: Request, prepare: Callable[[bytes], T]) -> T:
        """Reads the body, and hands it to `prepare` in another thread."""
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _too_large()
        upload = _Upload(asyncio.timeout(BODY_SECONDS))
        try:
            async with upload.deadline:
                self._uploads.add(upload)
                await self._read(request, upload)
                upload.complete = True
                upload.deadline.reschedule(None)
                body = b"".join(upload.chunks)
                upload.chunks.clear()
                return await anyio.to_thread.run_sync(prepare, body, abandon_on_cancel=True, limiter=self._threads)
        except TimeoutError:
            late = HTTPException(408, f"The request's body did not arrive within {BODY_SECONDS} seconds.")
            raise upload.refusal or late from None
        finally:
            self._forget(upload)

    def cut_off(self, reason: str) -> None:
        for upload in list(self._uploads):
            self._refuse(upload, UnavailableError(reason))

    async def _read(self, request: Request, upload: _Upload) -> None:
        async for chunk in request.stream():
            if upload.refusal:
                break
            upload.chunks.append(chunk)
            upload.size += len(chunk)
            upload.heard = time.monotonic()
            self._held_bytes += len(chunk)
            if upload.size > MAX_BODY_BYTES:
                raise _too_large()
            self._make_room(upload)
        if upload.refusal:
            raise upload.refusal

    def _make_room(self, growing: _Upload) -> None:
        """Stalled uploads go first, and then the largest."""
        is_small = growing.size <= _SMALL_BODY_BYTES
        most = _ALL_BODIES_BYTES if is_small else _ALL_BODIES_BYTES - _KEPT_FOR_SMALL_BYTES
        stalled_before = time.monotonic() - _STALLED_SECONDS
        while self._held_bytes > most and not growing.refusal:
            unfinished = (upload for upload in self._uploads if upload.size and not upload.complete)
            dropped = max(unfinished, key=lambda one: (one.heard < stalled_before, one.size), default=growing)
            self._refuse(dropped, OverloadedError("Too many large requests are arriving at once."))

    def _refuse(self, upload: _Upload, refusal: Exception) -> None:
        upload.refusal = refusal
        self._forget(upload)
        if not upload.deadline.expired():
            upload.deadline.reschedule(0)

    def _forget(self, upload: _Upload) -> None:
        self._uploads.discard(upload)
        self._held_bytes -= upload.size
        upload.chunks.clear()
        upload.size = 0
