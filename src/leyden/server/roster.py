"""The models that a server answers for."""

from typing import Protocol

from leyden.engine.process.client import EngineProcess
from leyden.errors import RequestError
from leyden.server.activity import Activity
from leyden.server.served_model import ANY_MODEL, ServedModel


class Roster(Protocol):
    """`get` and `all` may read the disk, and so are called off the event loop."""

    @property
    def activity(self) -> Activity: ...

    @property
    def memory_bytes(self) -> int | None:
        """What the models share, if there may be several."""

    @property
    def trouble(self) -> str | None:
        """Why the server can answer nothing."""

    def get(self, name: str | None) -> ServedModel: ...

    def all(self) -> list[ServedModel]: ...

    def used(self) -> list[ServedModel]:
        """Those that have been asked for."""


class OneModel:
    """It stays loaded for as long as the server runs."""

    memory_bytes = None

    def __init__(self, served: ServedModel, engine: EngineProcess) -> None:
        self.activity = served.activity
        self._served = served
        self._engine = engine

    @property
    def trouble(self) -> str | None:
        return self._engine.trouble

    def get(self, name: str | None) -> ServedModel:
        if name and name not in (self._served.name, ANY_MODEL):
            message = f"The model {name[:200]!r} is not served here; this server has {self._served.name!r}."
            raise RequestError(message, "model", "model_not_found")
        return self._served

    def all(self) -> list[ServedModel]:
        return [self._served]

    def used(self) -> list[ServedModel]:
        return [self._served]
