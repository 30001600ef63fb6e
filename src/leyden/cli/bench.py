"""leyden bench"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from leyden.cli.lab_options import (
    RESULTS,
    AsJson,
    Extra,
    KeyFile,
    Output,
    ServedModel,
    Silence,
    Url,
    json_object,
    listed,
    workload_kinds,
)
from leyden.cli.terminal import bars, run, screen
from leyden.errors import LeydenError

if TYPE_CHECKING:
    from leyden.lab.records.schema import Run
    from leyden.lab.report.study import Study
    from leyden.lab.workloads import Workload

_QUICK = ["depth", "sweep", "replay"]


def _values(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning, show_default=False)


def _workloads(names: list[str], settings: dict[str, Any]) -> list["Workload"]:
    """Each takes the settings that it knows."""
    from leyden.lab.settings import parse

    kinds = workload_kinds()
    if unknown := [name for name in names if name not in kinds]:
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(kinds)}.", param_hint="--workload")
    if "trace" in names and "file" not in settings:
        raise typer.BadParameter("trace needs --trace FILE.", param_hint="--workload")
    fields = {name: [field.alias or key for key, field in kinds[name].model_fields.items()] for name in names}
    known = {setting: None for name in names for setting in fields[name]}
    if unused := [setting for setting in settings if setting not in known]:
        raise LeydenError(f"{unused[0]} is not a setting of {' or '.join(names)}; there are {', '.join(known)}.")
    workloads = []
    for name in names:
        its_settings = {setting: value for setting, value in settings.items() if setting in fields[name]}
        workloads.append(parse(kinds[name], its_settings, name))
    return workloads


def _one_or_more(option: list[str] | None) -> list[str] | str | None:
    values = listed(option)
    return values[0] if values and len(values) == 1 else values


def _assigned(assignments: list[str]) -> dict[str, Any]:
    """The value of NAME=VALUE is read as JSON, or else taken as text."""
    settings = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        try:
            settings[name] = json.loads(text)
        except (ValueError, RecursionError):
            settings[name] = text
    return settings


def _as_json(result: "Run", study: "Study") -> dict[str, Any]:
    from leyden.lab.analysis.metrics import summary, warnings
    from leyden.lab.analysis.stalls import stalls

    on_the_front = {cell: on for (_, cell), on in study.on_a_front().items()}
    cells = [
        {
            "name": cell.name,
            "workload": cell.workload,
            **cell.point,
            **summary(cell),
            "pareto": on_the_front.get(cell.name),
            "stalls": [vars(stall) for stall in stalls(cell)],
            "warnings": warnings(cell) + cell.notes,
        }
        for cell in result.cells
    ]
    return {
        "run": result.id,
        "configuration": result.configuration,
        "outcome": result.outcome,
        "cause": result.cause,
        **summary(*result.cells),
        "cells": cells,
    }


def bench(
    url: Url,
    workload: Annotated[
        list[str] | None,
        typer.Option("--workload", "-w", metavar="KIND", help="depth, sweep, rate, replay, tau2 or extract."),
    ] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Replay this Mooncake JSONL.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Sizes that suit a laptop.")] = False,
    prompt_tokens: Annotated[int | None, _values("N", "Of each prompt.")] = None,
    output_tokens: Annotated[int | None, _values("N", "Of each reply.")] = None,
    requests: Annotated[int | None, _values("N", "In each cell.")] = None,
    depth: Annotated[list[str] | None, _values("N,...", "Tokens of context.")] = None,
    concurrency: Annotated[list[str] | None, _values("N,...", "Streams at once.")] = None,
    rate: Annotated[list[str] | None, _values("R,...", "Requests a second.")] = None,
    more: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any other setting.")] = None,
    model: ServedModel = None,
    api_key_file: KeyFile = None,
    extra: Extra = None,
    name: Annotated[str | None, typer.Option(help="What reports call this server.", show_default="its address")] = None,
    gpus: Annotated[int, typer.Option(min=1, help="That the server uses, for the Pareto front.")] = 1,
    processes: Annotated[
        int | None, typer.Option(min=1, max=256, help="Of the client.", show_default="as needed")
    ] = None,
    silence: Silence = 3600,
    output: Output = RESULTS,
    as_json: AsJson = False,
) -> None:
    """Measure a server on a workload. Exits with 1 if a request fails."""
    from leyden.client.http import Client
    from leyden.client.runtime import identify
    from leyden.client.target import base_url
    from leyden.lab.arms import Arm
    from leyden.lab.records.folder import RecordFolder
    from leyden.lab.records.schema import Configuration
    from leyden.lab.report.study import single_runs
    from leyden.lab.report.text import print_study
    from leyden.lab.runs import run_arm
    from leyden.lab.settings import parse

    settings = {
        "file": trace,
        "quick": quick or None,
        "requests": requests,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "depths": _one_or_more(depth),
        "concurrency": _one_or_more(concurrency),
        "rates": _one_or_more(rate),
        **_assigned(more or []),
    }
    kinds = listed(workload) or []
    if trace:
        kinds.append("trace")
    if not kinds:  # an option implies the workload that it belongs to
        kinds = [kind for kind, option in (("depth", depth), ("sweep", concurrency), ("rate", rate)) if option]
    if not kinds:
        kinds = _QUICK if quick else ["depth"]
    given = {setting: value for setting, value in settings.items() if value is not None}
    workloads = _workloads(list(dict.fromkeys(kinds)), given)
    address = base_url(url)
    arm_settings = {
        "name": name or address.partition("://")[2][:100],
        "url": address,
        "model": model,
        "silence": silence,
        "api_key_file": api_key_file,
        "extra": json_object(extra, "--extra"),
        "gpus": gpus,
    }
    arm = parse(Arm, arm_settings, "bench")
    for chosen in workloads:
        chosen.check(compared=False)
    store = RecordFolder(output)

    async def work() -> "Run":
        async with Client(arm.target(address)) as client:
            await identify(client)  # a wrong address is not worth a record
        with store.writing(), bars() as progress:
            return await run_arm(arm, store, workloads, progress=progress, processes=processes)

    result = run(work())
    study = single_runs([result], {result.configuration: store.get(Configuration, result.configuration)})
    if as_json:
        print(json.dumps(_as_json(result, study), indent=2))
    elif result.cells:
        print_study(screen(), study, leave_out=("Runs", "Configurations"))
    print(f"The record is {store.path(result.id)}.", file=sys.stderr)
    failed = [request.error for cell in result.cells for request in cell.requests if request.error]
    if result.cause or failed:
        raise LeydenError(result.cause or f"{len(failed)} of the requests failed, the first with: {failed[0]}")
    if all(cell.skipped for cell in result.cells):
        raise LeydenError(f"Nothing was measured: {result.cells[0].skipped}. Try --quick.")
