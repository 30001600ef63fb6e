"""Every downloaded model, served by an engine that is started when a reply needs it."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from leyden.chat.prompting.prompts import Prompter
from leyden.engine.process.client import EngineProcess
from leyden.engine.types import EngineInfo, EngineOptions, Load, LookAhead, Request, Token
from leyden.errors import UnavailableError
from leyden.runtimes.catalog import Catalog, Offer
from leyden.server.activity import Activity
from leyden.server.pool.residence import Residence, Tenant
from leyden.server.protocols.responses.store import ResponseStore
from leyden.server.served_model import ANY_MODEL, ServedModel

_SPARE_TOKENIZERS = 2  # of models that are not loaded. Each takes about a second to read again, and 100 MiB to keep
_SWEEP_SECONDS = 1


class EngineOnDemand:
    """It says what its engine will be like before there is one, so a request is checked without waiting for a load."""

    def __init__(self, offer: Offer, options: EngineOptions, residence: Residence[EngineProcess], memory: int) -> None:
        allotment = offer.allotment
        self._offer = offer
        self._residence = residence
        self._options = replace(
            options,
            device=options.device if allotment.gpu_share or options.device != "auto" else "cpu",
            max_model_len=allotment.context,
            max_num_seqs=allotment.streams,
            state_bytes=allotment.state_bytes,
            cache_bytes=allotment.cache_bytes,
            gpu_share=allotment.gpu_share or None,
        )
        self._planned = EngineInfo(
            "",
            0,
            allotment.vocab_size,
            allotment.context,
            allotment.cache_bytes,
            allotment.streams,
            weights=offer.weights,
        )
        self._tenant = Tenant(offer.name, (min(1, allotment.host_bytes / memory), allotment.gpu_share), self._start)

    @property
    def info(self) -> EngineInfo:
        return process.info if (process := self._process()) else self._planned

    @property
    def load(self) -> Load:
        return process.load if (process := self._process()) else Load()

    @property
    def pid(self) -> int | None:
        return process.pid if (process := self._process()) else None

    @property
    def state(self) -> str:
        stay = self._residence.stay_of(self._tenant)
        if stay is None:
            return "not loaded"
        if stay.is_over:
            return "unloading"
        if stay.loaded:
            return "loaded"
        return "loading" if stay.admitted else "waiting for memory"

    async def generate(self, request: Request) -> AsyncGenerator[Token, None]:
        async with self._residence.using(self._tenant) as process, aclosing(process.generate(request)) as tokens:
            async for token in tokens:
                yield token

    def require_available(self) -> None:
        if self._residence.closed:
            raise UnavailableError(self._residence.closed)

    def look_ahead(self, guess: LookAhead) -> None:
        if self.state == "loaded" and (process := self._process()):
            process.look_ahead(guess)

    def _process(self) -> EngineProcess | None:
        stay = self._residence.stay_of(self._tenant)
        return stay.process if stay and stay.loaded else None

    async def _start(self) -> EngineProcess:
        await asyncio.to_thread(self._offer.require_intact)
        process = EngineProcess()
        process.load_model(self._offer.path, self._options)
        return process


class Pool:
    """A `Roster` of the catalog's models."""

    trouble = None  # no one model's failure is the server's

    def __init__(self, catalog: Catalog, options: EngineOptions, max_queue: int, idle_seconds: float) -> None:
        self.activity = Activity()
        self.memory_bytes = catalog.memory_bytes
        self.residence: Residence[EngineProcess] = Residence(idle_seconds)
        self._catalog = catalog
        self._options = options
        self._max_queue = max_queue
        self._idle_seconds = idle_seconds
        self._responses = ResponseStore()  # one for all, so that a conversation may change its model
        self._served: dict[str, tuple[Offer, ServedModel]] = {}
        self._last_asked_for: dict[str, float] = {}
        self._lock = threading.Lock()

    def get(self, name: str | None) -> ServedModel:
        offer = self._catalog.find(name) if name and name != ANY_MODEL else self._catalog.only()
        served = self._served_for(offer)
        self._last_asked_for[offer.name] = time.monotonic()
        return served

    def all(self) -> list[ServedModel]:
        return [self._served_for(offer) for offer in self._catalog.offers()]

    def used(self) -> list[ServedModel]:
        """Most recently first."""
        times = dict(self._last_asked_for)
        return [self._served[name][1] for name in sorted(times, key=times.__getitem__, reverse=True)]

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.residence.sweep()
            unloaded = [served for served in self.used() if served.engine.state == "not loaded"]
            for place, served in enumerate(unloaded):
                seconds = time.monotonic() - self._last_asked_for[served.name]
                spare = place >= _SPARE_TOKENIZERS or 0 < self._idle_seconds < seconds
                if spare and seconds > _SWEEP_SECONDS and not served.admission.admitted:
                    served.forget_prompter()

    def _served_for(self, offer: Offer) -> ServedModel:
        with self._lock:
            known = self._served.get(offer.name)
            if known is None or known[0] != offer:
                engine = EngineOnDemand(offer, self._options, self.residence, self.memory_bytes)
                capacity = offer.allotment.streams + self._max_queue
                served = ServedModel(
                    offer.name, partial(_prompter, offer), engine, capacity, self.activity, self._responses
                )
                served.allotted_bytes = offer.allotment.host_bytes
                known = self._served[offer.name] = offer, served
            return known[1]


def _prompter(offer: Offer) -> Prompter:
    offer.require_intact()
    return Prompter(offer.path)
