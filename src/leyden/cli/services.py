"""leyden ps, logs, down and recipes"""

import json
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from leyden.cli.lab_options import AsJson, screen
from leyden.errors import LeydenError

Name = Annotated[str, typer.Argument(metavar="NAME", help="As `leyden ps` lists it.")]


def ps(as_json: AsJson = False) -> None:
    """List what `up` has started."""
    from leyden.lab.report.tables import Row, Table
    from leyden.lab.report.text import print_table
    from leyden.runtimes.services import services

    found = services()
    if as_json:
        fields = {"name", "model", "recipe", "url", "key_file", "started"}
        listed = [
            service.model_dump(mode="json", include=fields)
            | {"state": service.state}
            | {
                "members": [
                    {"name": m.name, "url": m.url, "pid": m.leader.pid, "alive": bool(m.leader.process())}
                    for m in service.members
                ]
            }
            for service in found
        ]
        print(json.dumps(listed, indent=2))
    elif found:
        rows = [
            Row(
                [
                    s.name,
                    s.state,
                    (s.active and s.url) or "",
                    s.recipe,
                    s.model,
                    time.strftime("%b %d %H:%M", time.localtime(s.started)),
                ]
            )
            for s in found
        ]
        print_table(screen(), Table("", ["Name", "State", "Address", "Recipe", "Model", "Started"], rows))
    else:
        print("Nothing has been started; `leyden up MODEL` does that.")


def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing.")] = False,
    tail: Annotated[int | None, typer.Option("--tail", "-n", min=0, help="Only the last lines of each log.")] = None,
) -> None:
    """Print a service's logs."""
    from collections import deque
    from contextlib import ExitStack

    from leyden.keys import read_key
    from leyden.lab.report.text import printable
    from leyden.runtimes.services import find

    service, key = find(name), "\0"
    with suppress(LeydenError):
        key = read_key(service.key_file)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        files = {
            path.stem: stack.enter_context(path.open(errors="replace")) for path in sorted(service.folder.glob("*.log"))
        }
        while True:
            for member, file in files.items():
                for line in file if tail is None else deque(file, tail):
                    print(
                        f"{member} | " * (len(files) > 1) + printable(line.replace(key, "[key]")).rstrip(), flush=follow
                    )
            if not follow:
                return
            tail = None
            time.sleep(0.2)


def down(
    name: Name,
    purge: Annotated[
        bool, typer.Option("--purge", help="Also remove its key and logs, and what it downloaded.")
    ] = False,
) -> None:
    """Stop a service."""
    from leyden.runtimes import hosting

    hosting.down(name, purge, lambda text: print(text, file=sys.stderr))
    print(f"{name} is gone." if purge else f"{name} has stopped. Its key and logs are kept; --purge removes them.")


def recipes(as_json: AsJson = False) -> None:
    """List the recipes, with their sources and whether they have been run."""
    from leyden.lab.report.tables import Row, Table
    from leyden.lab.report.text import print_table
    from leyden.runtimes.recipes import book

    if as_json:
        print(json.dumps([recipe.model_dump() | {"image": recipe.pinned_image} for recipe in book().recipe], indent=2))
        return
    rows = [
        Row([r.name, ", ".join(r.models).replace("*", "any") or "others", r.about, r.source, r.run or "never"])
        for r in book().recipe
    ]
    print_table(screen(), Table("", ["Recipe", "Models", "What for", "Source", "Run by this project"], rows))
