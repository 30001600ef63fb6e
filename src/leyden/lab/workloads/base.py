"""What every workload has."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from pydantic import Field, model_validator

from leyden.client.reply import CHAT, Json
from leyden.lab.load.bench import Bench
from leyden.lab.records.schema import Cell
from leyden.lab.settings import Later, Name, Settings
from leyden.lab.workloads.targets import Targets

WARM_UP_TOKENS = 16


class Workload(Settings, ABC):
    kind: ClassVar[str]
    quick_settings: ClassVar[Json] = {}  # what `quick` stands for

    name: Name | None = None
    quick: bool = False
    warmup: int = Field(1, ge=0, le=100)  # discarded requests before each cell, for each stream
    targets: Later[Targets] = Field({})

    @model_validator(mode="before")
    @classmethod
    def _apply_quick(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("quick"):
            return cls.quick_settings | given
        return given

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def route(self) -> str:
        """One that the server must have."""
        return CHAT

    def cell(self, **known: Any) -> Cell:
        return Cell(workload=self.label, kind=self.kind, targets=self.targets, **known)

    def record(self) -> Json:
        """All that defines it, and no path of this machine."""
        return {"kind": self.kind} | self.model_dump(mode="json")

    def longest_prompt(self) -> int:
        """In tokens, as far as it is known: the guard tests recall at least this deep."""
        return 0

    def check(self, compared: bool) -> None:
        """Raises, before anything is started, if it could not run."""

    @abstractmethod
    async def run(self, bench: Bench) -> None: ...
