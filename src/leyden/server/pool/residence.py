"""Which models are in memory. Everything here runs on the event loop, and knows models only by their sizes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from leyden.errors import EngineError, LeydenError, UnavailableError
from leyden.server.transport import first_of

log = logging.getLogger(__name__)


class Process(Protocol):
    @property
    def trouble(self) -> str | None: ...

    async def ready(self) -> None: ...

    async def run(self) -> None:
        """It returns if the process dies."""

    def cut_off(self, reason: str) -> None: ...

    async def aclose(self) -> None: ...


P = TypeVar("P", bound=Process)


@dataclass(eq=False)
class Tenant(Generic[P]):
    """A model that may be loaded."""

    name: str
    shares: tuple[float, float]  # of the host's memory and of the GPU's, each at most 1
    start: Callable[[], Awaitable[P]]


@dataclass(eq=False)
class Stay(Generic[P]):
    """One load of a model, from the first request's wait for room until its process has ended."""

    tenant: Tenant[P]
    users: int = 0  # replies that are running or waiting
    last_used: float = field(default_factory=time.monotonic)
    admitted: bool = False  # its memory is set aside
    process: P | None = None
    loaded: bool = False
    failure: LeydenError | None = None
    leaving: str | None = None  # why it takes no new users, and ends with its last

    @property
    def is_over(self) -> bool:
        return bool(self.leaving) and not self.users


class Residence(Generic[P]):
    """Loads take their turns in the order of their first requests, so that a busy model cannot keep another out."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._stays: list[Stay[P]] = []  # oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self.closed: str | None = None

    def stay_of(self, tenant: Tenant[P]) -> Stay[P] | None:
        """The one that is in memory, or else the one that waits."""
        return next((stay for stay in self._stays if stay.tenant is tenant), None)

    @asynccontextmanager
    async def using(self, tenant: Tenant[P]) -> AsyncIterator[P]:
        """Waits until the model is loaded, and keeps it so."""
        if self.closed:
            raise UnavailableError(self.closed)
        self.sweep()
        open_stays = (stay for stay in self._stays if stay.tenant is tenant and not stay.leaving)
        stay = next(open_stays, None) or self._begin(tenant)
        stay.users += 1
        self._settle()
        try:
            await self._until(lambda: stay.loaded or stay.failure)
            if stay.failure:
                raise stay.failure
            assert stay.process
            yield stay.process
        finally:
            stay.users -= 1
            stay.last_used = time.monotonic()
            if not stay.users and not stay.admitted:
                stay.leaving = stay.leaving or "nobody waits for it"
            self._settle()

    def sweep(self) -> None:
        """To be called about every second."""
        for stay in self._stays:
            if not (stay.loaded and stay.process):
                continue
            if trouble := stay.process.trouble:
                stay.process.cut_off(trouble)
                self._dismiss(stay, trouble.rstrip("."))
            elif not stay.users and 0 < self._idle_seconds < time.monotonic() - stay.last_used:
                self._dismiss(stay, "it was idle")

    def cut_off(self, reason: str) -> None:
        """Fails the requests that are under way, and all later ones."""
        self.closed = reason
        for stay in self._stays:
            stay.failure = UnavailableError(reason)
            stay.leaving = stay.leaving or "the server stops"
            if stay.process:
                stay.process.cut_off(reason)
        self._settle()

    async def close(self, reason: str) -> None:
        """Returns once every engine has saved its state and ended."""
        self.cut_off(reason)
        await asyncio.gather(*self._tasks)

    def _begin(self, tenant: Tenant[P]) -> Stay[P]:
        stay = Stay(tenant)
        self._stays.append(stay)
        task = asyncio.create_task(self._live(stay))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return stay

    def _dismiss(self, stay: Stay[P], reason: str) -> None:
        if not stay.leaving:
            stay.leaving = reason
            self._settle()

    def _settle(self) -> None:
        """After any change: lets in those that have room, makes room for the next, and wakes whoever waits."""
        for waiting in (stay for stay in self._stays if not (stay.admitted or stay.leaving)):
            in_the_way = self._in_the_way_of(waiting)
            for stay in in_the_way:
                stay.leaving = stay.leaving or f"{waiting.tenant.name} needs its memory"
            if in_the_way:
                break
            waiting.admitted = True
        self._changed.set()
        self._changed = asyncio.Event()

    def _in_the_way_of(self, new: Stay[P]) -> list[Stay[P]]:
        """As few as will do. Idle models go before busy ones, and of each kind the least recently used."""

        def fits_beside(others: list[Stay[P]]) -> bool:
            shares = zip(*(stay.tenant.shares for stay in (new, *others)), strict=True)
            # The model's earlier stay must have saved its state before the new one looks for it.
            return all(sum(of_one_memory) <= 1 for of_one_memory in shares) and all(
                stay.tenant.name != new.tenant.name for stay in others
            )

        present = [stay for stay in self._stays if stay.admitted]
        present.sort(key=lambda stay: (stay.users > 0, not stay.leaving, stay.last_used))
        kept: list[Stay[P]] = []
        for stay in reversed(present):
            if fits_beside([*kept, stay]):
                kept.append(stay)
        return [stay for stay in present if stay not in kept]

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    async def _live(self, stay: Stay[P]) -> None:
        try:
            await self._until(lambda: stay.admitted or stay.is_over)
            if not stay.is_over:
                await first_of(self._load_and_run(stay), self._until(lambda: stay.is_over))
        except Exception as error:
            log.error(
                "%s could not be loaded: %s", stay.tenant.name, error, exc_info=not isinstance(error, LeydenError)
            )
            stay.failure = EngineError(f"{stay.tenant.name} could not be loaded: {error}")
        finally:
            trouble = stay.process and stay.process.trouble
            stay.leaving = stay.leaving or (trouble or "it failed").rstrip(".")
            self._settle()
            if stay.process:
                await stay.process.aclose()
            if stay.loaded:
                log.info("Unloaded %s: %s", stay.tenant.name, stay.leaving)
            self._stays.remove(stay)
            self._settle()

    async def _load_and_run(self, stay: Stay[P]) -> None:
        began = time.monotonic()
        stay.process = await stay.tenant.start()
        await stay.process.ready()
        log.info("Loaded %s in %.1f s", stay.tenant.name, time.monotonic() - began)
        stay.loaded = True
        self._settle()
        await stay.process.run()
