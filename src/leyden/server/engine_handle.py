"""What the routes need of an engine, whether it is running or will be started for them."""

from collections.abc import AsyncGenerator
from typing import Protocol

from leyden.engine.types import EngineInfo, Load, LookAhead, Request, Token


class EngineHandle(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def load(self) -> Load: ...

    @property
    def state(self) -> str:
        """`loaded`, or in words what it is instead."""

    @property
    def pid(self) -> int | None: ...

    def generate(self, request: Request) -> AsyncGenerator[Token, None]: ...

    def require_available(self) -> None: ...

    def look_ahead(self, guess: LookAhead) -> None: ...
