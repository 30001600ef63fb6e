"""A comparison's plan, from its TOML file."""

import os
import tomllib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from leyden.errors import LeydenError
from leyden.files import read_text
from leyden.lab.arms import Arm
from leyden.lab.guard import GuardSettings
from leyden.lab.records.folder import digest
from leyden.lab.settings import Name, Settings, parse
from leyden.lab.workloads import KINDS, Workload

MOST_PLAN_MIB = 1


class Plan(Settings):
    title: Name = "Comparison"
    starts: int = Field(3, ge=1, le=100)
    guard: Literal["require", "record"] = "require"
    check: GuardSettings = GuardSettings()
    processes: int | None = Field(None, ge=1, le=256)
    folder: Path = Path()  # of its file
    arms: list[Arm] = Field(min_length=1, max_length=32)
    workloads: list[Workload] = Field(min_length=1, max_length=64)

    def _files(self, arm: Arm) -> list[str]:
        return [os.path.relpath(path, self.folder) for path in (arm.folder, *(arm.weights or ()))]

    def id(self) -> str:
        """It leaves out the starts, timeouts and key files, so that those can change in the course of a comparison."""
        arms = [arm.public() | {"model": arm.model, "files": self._files(arm)} for arm in self.arms]
        workloads = [workload.record() for workload in self.workloads]
        return "cmp-" + digest([self.title, self.guard, self.check.model_dump(mode="json"), arms, workloads])


def require_distinct(what: str, names: list[str]) -> None:
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise LeydenError(f"Two {what}s are called {twice[0]}; give each its own name.")


def _pop_tables(given: dict[str, Any], name: str, path: Path) -> list[dict[str, Any]]:
    """People write [[arm]], [[arms]] and, for a single one, [arm]."""
    tables = []
    for spelling in (name, f"{name}s"):
        value = given.pop(spelling, [])
        tables += value if isinstance(value, list) else [value]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise LeydenError(f"{path} needs at least one [[{name}]] table.")
    return tables


def _arm(table: dict[str, Any], where: str, folder: Path) -> Arm:
    if "recipe" in table:
        from leyden.lab.recipe_arms import recipe_arm

        return recipe_arm(table, where, folder)
    return parse(Arm, table, where, folder)


def read_plan(path: Path, kinds: Mapping[str, type[Workload]] = KINDS) -> Plan:
    try:
        given = tomllib.loads(read_text(path, "plan", MOST_PLAN_MIB))
    except (ValueError, RecursionError) as error:
        raise LeydenError(f"The plan {path} is not TOML: {error}.") from None
    folder = path.parent.absolute()
    arms = [_arm(table, f"{path}, arm {n}", folder) for n, table in enumerate(_pop_tables(given, "arm", path), 1)]
    workloads = []
    for n, table in enumerate(_pop_tables(given, "workload", path), 1):
        kind = table.pop("kind", None)
        if not isinstance(kind, str) or kind not in kinds:
            raise LeydenError(f"{path}, workload {n}: kind must be one of {', '.join(kinds)}.")
        workloads.append(parse(kinds[kind], table, f"{path}, workload {n}", folder))
    require_distinct("arm", [arm.name for arm in arms])
    require_distinct("workload", [workload.label for workload in workloads])
    settings = {"title": path.stem[:100], **given, "folder": folder, "arms": arms, "workloads": workloads}
    return parse(Plan, settings, str(path))
