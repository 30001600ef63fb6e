"""leyden check"""

import json
from contextlib import suppress
from typing import Annotated

import typer

from leyden.cli.lab_options import AsJson, Extra, KeyFile, ServedModel, Silence, Url, json_object, listed
from leyden.cli.terminal import bars, run, screen


def check(
    url: Url,
    model: ServedModel = None,
    api_key_file: KeyFile = None,
    only: Annotated[list[str] | None, typer.Option(metavar="ITEM", help="Run just these items.")] = None,
    depth: Annotated[int | None, typer.Option(help="Test recall this deep.", show_default="as patience allows")] = None,
    patience: Annotated[float, typer.Option(metavar="SECONDS", help="For one long prompt.")] = 60,
    max_tokens: Annotated[int, typer.Option(help="The longest reply, thinking included.")] = 2048,
    extra: Extra = None,
    silence: Silence = 3600,
    as_json: AsJson = False,
) -> None:
    """Test whether a server works. Exits with 1 if an item fails."""
    from leyden.client.http import Client
    from leyden.client.reply import CHAT
    from leyden.client.runtime import Runtime, identify
    from leyden.client.target import Target, base_url
    from leyden.keys import read_key
    from leyden.lab.guard import GuardSettings, guard
    from leyden.lab.load.bench import RunError
    from leyden.lab.records.schema import Item
    from leyden.lab.report.tables import guard_table
    from leyden.lab.report.text import print_table, printable
    from leyden.lab.runs import first_token
    from leyden.lab.settings import parse

    given = {"only": listed(only), "depth": depth, "patience": patience, "max_tokens": max_tokens}
    settings = parse(GuardSettings, given, "check")
    key = read_key(api_key_file) if api_key_file else None
    target = Target(base_url(url), model, key, json_object(extra, "--extra"), silence)

    async def work() -> tuple[Runtime, list[Item]]:
        async with Client(target) as client:
            with suppress(RunError, TimeoutError):  # it loads the model; the items then say what is wrong
                await first_token(client, CHAT)
            with bars() as progress:
                runtime = await identify(client)
                return runtime, await guard(client, runtime, settings, progress)

    runtime, items = run(work())
    passed = all(item.status != "fail" for item in items)
    if as_json:
        found = {"url": target.url, "passed": passed, "runtime": runtime.model_dump()}
        print(json.dumps(found | {"items": [item.model_dump() for item in items]}, indent=2))
    else:
        print(printable(f"{runtime} serves {runtime.model} at {target.url}."))
        print_table(screen(), guard_table({"": items}))
    raise typer.Exit(0 if passed else 1)
