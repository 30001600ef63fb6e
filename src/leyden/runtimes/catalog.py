"""The downloaded models that Leyden's engine can run, each with its memory. Nothing here asks the network."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from leyden.backends import machine
from leyden.backends.gpu import presence
from leyden.checkpoint.outward import outward_digest
from leyden.errors import LeydenError, RequestError
from leyden.hub.downloaded import Downloaded, downloaded, listed
from leyden.hub.locate import Reference
from leyden.hub.receipts import stamp
from leyden.runtimes import devices
from leyden.runtimes.allotment import Allotment, allot
from leyden.runtimes.fit import Demand, gib


@dataclass(frozen=True)
class Offer:
    name: str
    path: Path
    allotment: Allotment
    weights: str  # the digest that its engine will give
    version: object  # changes when any of its files does

    def require_intact(self) -> None:
        """It hashes the files that have been touched since they were verified."""
        Reference.of(self.path).fetch()


def _version(path: Path) -> object:
    return str(path), [stamp(file) for file in (sorted(path.glob("*")) if path.is_dir() else [path])]


def _without_paths(model: Downloaded) -> Downloaded:
    """Clients neither see a path nor give one."""
    return replace(model, name=model.path.stem) if Path(model.name).is_absolute() else model


class Catalog:
    """It looks at the disk in every call, so a model is there once it is pulled. Any thread may call it."""

    def __init__(
        self, memory_bytes: int | None, device: str, demand: Demand, streams: int | None, cache_bytes: int | None
    ) -> None:
        limit = machine.memory_limit()
        if memory_bytes is not None and not 0 < memory_bytes <= limit:
            raise LeydenError(f"--memory must be more than 0, and at most this machine's {gib(limit)}.")
        self.memory_bytes = memory_bytes or limit
        gpu = devices.local_gpu() if device.startswith(("auto", "cuda")) and not presence.why_no_gpu() else None
        host = replace(devices.cpu(self.memory_bytes), id="server", name="this server")
        self._devices = [gpu] if gpu and device != "auto" else [*filter(None, [gpu]), host]
        self._demand = demand
        self._streams = streams
        self._cache_bytes = cache_bytes
        self._known: dict[str, tuple[object, Offer | str]] = {}  # by name: the version, and its offer or why none
        self._lock = threading.Lock()

    def offers(self) -> list[Offer]:
        outcomes = (self._examined(_without_paths(model)) for model in downloaded())
        return [outcome for outcome in outcomes if isinstance(outcome, Offer)]

    def find(self, name: str) -> Offer:
        models = [_without_paths(model) for model in downloaded()]
        tests: list[Callable[[Downloaded], bool]] = [
            lambda model: model.name.lower() == name.lower(),
            lambda model: name.lower() in map(str.lower, model.aliases),
        ]
        for test in tests:
            if len(matches := list(filter(test, models))) == 1:
                outcome = self._examined(matches[0])
                if isinstance(outcome, str):
                    raise RequestError(f"{matches[0].name} cannot be served: {outcome}", "model")
                return outcome
        message = f"The model {name[:200]!r} is not served here; {self._advice()}"
        raise RequestError(message, "model", "model_not_found")

    def only(self) -> Offer:
        """For a request that names none. Which model answers must not depend on other clients' requests."""
        offers = self.offers()
        if len(offers) != 1:
            raise RequestError(f"The request must name its model; {self._advice()}", "model")
        return offers[0]

    def _advice(self) -> str:
        names = [offer.name for offer in self.offers()]
        return f"this server has {listed(names) or 'none'}. `leyden pull`, on its machine, adds one."

    def _examined(self, model: Downloaded) -> Offer | str:
        version = _version(model.path)
        known = self._known.get(model.name)
        if known is None or known[0] != version:
            try:
                outcome: Offer | str = Offer(
                    model.name, model.path, self._allot(model), outward_digest(model.path), version
                )
            except LeydenError as error:
                outcome = str(error).replace(str(model.path), model.name)
            known = self._known[model.name] = version, outcome
        return known[1]

    def _allot(self, model: Downloaded) -> Allotment:
        reference = Reference.of(model.path)
        config, (_, sizes) = reference.config, reference.described
        *preferred, last = self._devices
        with self._lock:  # a dry run is not written for two threads
            for device in preferred:
                with suppress(LeydenError):
                    return allot(model.name, config, sizes, device, self._demand, self._streams, self._cache_bytes)
            return allot(model.name, config, sizes, last, self._demand, self._streams, self._cache_bytes)
