"""leyden ps, logs, down, restart, install, uninstall and recipes"""

import json
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from leyden.cli.lab_options import AsJson
from leyden.cli.options import service_names
from leyden.cli.terminal import screen
from leyden.cli.up import announce, start_again
from leyden.errors import LeydenError

if TYPE_CHECKING:
    from leyden.runtimes.services import Service

Name = Annotated[
    str,
    typer.Argument(
        metavar="NAME", help="As `leyden ps` lists it, or what `up` was given.", autocompletion=service_names
    ),
]
_ALL = "all"  # what `up` calls a service when it is given nothing


def _as_json(service: "Service") -> dict[str, Any]:
    fields = service.model_dump(mode="json", include={"name", "model", "recipe", "url", "key_file", "started"})
    members = [
        {"name": member.name, "url": member.url, "pid": member.leader.pid, "alive": bool(member.leader.process())}
        for member in service.members
    ]
    return fields | {"state": service.state, "installed": service.unit is not None, "members": members}


def _as_cells(service: "Service") -> list[str]:
    address = service.url if service.active else None
    started = time.strftime("%b %d %H:%M", time.localtime(service.started))
    state = f"{service.state}, installed" if service.unit else service.state
    return [service.name, state, address or "", service.recipe, service.model or "all that are downloaded", started]


def ps(as_json: AsJson = False) -> None:
    """List what `up` has started."""
    from leyden.lab.report.table import Row, Table
    from leyden.lab.report.text import print_table
    from leyden.runtimes.services import services

    found = services()
    if as_json:
        print(json.dumps([_as_json(service) for service in found], indent=2))
    elif found:
        rows = [Row(_as_cells(service)) for service in found]
        print_table(screen(), Table("", ["Name", "State", "Address", "Recipe", "Model", "Started"], rows))
    else:
        print("Nothing has been started; `leyden up MODEL` does that.")


def logs(
    name: Name = _ALL,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing.")] = False,
    tail: Annotated[int | None, typer.Option("--tail", "-n", min=0, help="Only the last lines of each log.")] = None,
    previous: Annotated[
        int, typer.Option("--previous", "-p", count=True, help="Of the start before. Repeat it to go further back.")
    ] = 0,
) -> None:
    """Print a service's logs."""
    from collections import deque
    from contextlib import ExitStack

    from leyden.keys import read_keys
    from leyden.lab.report.text import printable
    from leyden.runtimes.services import find

    service = find(name)
    keys: list[str] = []
    with suppress(LeydenError):
        keys = sorted(read_keys(service.key_file).values(), key=len, reverse=True)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        paths = sorted(service.folder.glob(service.log("*", previous).name))
        if previous and not paths:
            raise LeydenError(f"{service.name} has no log of so early a start.")
        files = {path.name.partition(".log")[0]: stack.enter_context(path.open(errors="replace")) for path in paths}
        while True:
            for member, file in files.items():
                prefix = f"{member} | " if len(files) > 1 else ""
                for line in file if tail is None else deque(file, tail):
                    text = line
                    for key in keys:
                        text = text.replace(key, "[key]")
                    print(prefix + printable(text).rstrip(), flush=follow)
            if not follow:
                return
            tail = None
            time.sleep(0.2)


def down(
    name: Name = _ALL,
    purge: Annotated[
        bool, typer.Option("--purge", help="Also remove its key and logs, and what it downloaded.")
    ] = False,
) -> None:
    """Stop a service."""
    from leyden.runtimes import hosting

    name = hosting.down(name, purge, lambda text: print(text, file=sys.stderr))
    print(f"{name} is gone." if purge else f"{name} has stopped. Its key and logs are kept; --purge removes them.")


def _repeatable(name: str) -> "Service":
    from leyden.runtimes.services import find

    service = find(name)
    if not service.invocation:
        advice = f"run `leyden down {service.name}`, and then `leyden up` with its model and options"
        raise LeydenError(f"The Leyden that started {service.name} did not note how; {advice}.")
    return service


def restart(name: Name = _ALL) -> None:
    """Stop a service, and start it as it was."""
    from leyden.runtimes import hosting

    name = hosting.down(_repeatable(name).name, purge=False, say=print)
    start_again(_repeatable(name), {}, [], foreground=False)


def install(
    name: Name = _ALL,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print its file, and change nothing.")] = False,
) -> None:
    """Hand a service to systemd or launchd, which start it again after a crash and a reboot."""
    from leyden.runtimes import installation
    from leyden.runtimes.managers import manager_of

    service = _repeatable(name)
    manager = manager_of(service.name)
    if dry_run:
        print(f"This would be {manager.path}:", file=sys.stderr)
        print(manager.text(), end="")
        return
    announce(installation.install(service))
    print(f"It is installed as {manager.path}; `leyden uninstall {service.name}` undoes that.")
    if warning := manager.outlive_logins():
        print(warning, file=sys.stderr)


def uninstall(name: Name = _ALL) -> None:
    """Stop a service, and take it from systemd or launchd."""
    from leyden.runtimes import installation
    from leyden.runtimes.services import find

    service = find(name)
    installation.uninstall(service)
    print(f"{service.name} has stopped, and is no longer installed. `leyden up {service.name}` starts it.")


def recipes(as_json: AsJson = False) -> None:
    """List the recipes, with their sources and whether they have been run."""
    from leyden.lab.report.table import Row, Table
    from leyden.lab.report.text import print_table
    from leyden.runtimes.recipes import recipe_book

    if as_json:
        print(
            json.dumps(
                [recipe.model_dump() | {"image": recipe.pinned_image} for recipe in recipe_book().recipe], indent=2
            )
        )
        return
    rows = []
    for recipe in recipe_book().recipe:
        models = ", ".join(recipe.models).replace("*", "any") or "others"
        rows.append(Row([recipe.name, models, recipe.about, recipe.source, recipe.run or "never"]))
    print_table(screen(), Table("", ["Recipe", "Models", "What for", "Source", "Run by this project"], rows))
