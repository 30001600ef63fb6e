"""An arm that names a recipe, and leaves its command to `leyden up`'s rules."""

import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PrivateAttr

from leyden.errors import LeydenError
from leyden.files import home
from leyden.keys import read_or_create_key
from leyden.lab.arms import Arm, Started
from leyden.lab.settings import Settings, Tokens, parse
from leyden.runtimes import docker, hosting, launch
from leyden.runtimes.choice import choose
from leyden.runtimes.options import HostingOptions
from leyden.runtimes.plans import Choice
from leyden.runtimes.preflight import preflight

_SERVICE = "lab.compare"


class _RecipeSettings(Settings):
    recipe: str
    model: str
    context: Tokens | None = None
    concurrency: int | None = Field(None, ge=1)
    speculate: Literal["auto", "off", "mtp", "dflash", "dspark"] | None = None
    kv_cache_dtype: Literal["fp8", "int8"] | None = None
    tensor_parallel: int | None = Field(None, ge=1)
    program: str | None = None
    image: str | None = None
    flags: str | list[str] = ""
    force: bool = False


class RecipeArm(Arm):
    _choice: Choice = PrivateAttr()
    _gpus: list[str] = PrivateAttr()
    _force: bool = PrivateAttr()

    def check(self) -> None:
        super().check()
        for warning in preflight(self._choice, self._gpus, self._force):
            print(f"Warning: {self.name}: {warning}", file=sys.stderr)
        hosting.fetch(self._choice, lambda *_: None)
        read_or_create_key(Path(self.api_key_file or ""), quiet=True)

    async def weight_hashes(self) -> dict[str, str]:
        receipt = self._choice.model.receipt
        if not receipt:
            return await super().weight_hashes()
        return {entry.path: str(entry.sha256) for entry in receipt.manifest.entries}

    @asynccontextmanager
    async def start(self, log: Path) -> AsyncIterator[Started]:
        try:
            async with super().start(log) as server:
                yield server
        finally:
            if self._choice.image:  # a container outlives a client that was killed
                docker.remove_containers(_SERVICE)


def recipe_arm(table: dict[str, Any], where: str, folder: Path) -> Arm:
    of_recipe = {name: value for name, value in table.items() if name in _RecipeSettings.model_fields}
    rest = {name: value for name, value in table.items() if name not in of_recipe}
    wanted = parse(_RecipeSettings, of_recipe, where)
    if clashing := {"url", "command"} & set(rest):
        raise LeydenError(f"{where}: {clashing.pop()} contradicts recipe.")
    try:
        flags = shlex.split(wanted.flags) if isinstance(wanted.flags, str) else wanted.flags
        launch.check_flags(flags)
        model = str(folder / wanted.model) if (folder / wanted.model).exists() else wanted.model
        options = replace(HostingOptions(**dict(wanted)), model=model, flags=flags)
        choice = choose(options)
        site = launch.Site(_SERVICE, home() / "compare.key")
        member = launch.server(choice, options, site, 0, site.host, "{port}")
    except (LeydenError, ValueError) as error:
        raise LeydenError(f"{where}: {error}") from None
    given = {"name": choice.recipe.name, "gpus": choice.demand.devices} | rest
    given |= {"command": member.command, "api_key_file": site.key_file, "model": launch.served_name(options)}
    arm = parse(RecipeArm, given, where, folder)
    arm = arm.model_copy(update={"env": member.process_env | arm.env})
    arm._choice = choice
    arm._gpus = hosting.gpus_of([member])
    arm._force = wanted.force
    # Not in `check`, where an earlier arm's download would come first.
    print(f"{arm.name}:", *choice.explanation, sep="\n  ", file=sys.stderr)
    return arm
