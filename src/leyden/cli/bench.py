"""leyden bench"""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from leyden.cli import workload_options as sent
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
)
from leyden.cli.terminal import bars, run, screen
from leyden.errors import LeydenError

if TYPE_CHECKING:
    from leyden.lab.records.schema import Run
    from leyden.lab.report.study import Study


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
    context: typer.Context,
    url: Url,
    workload: sent.Kinds = None,
    trace: sent.TraceFile = None,
    block_tokens: sent.BlockTokens = None,
    quick: sent.Quick = False,
    prompt_tokens: sent.PromptTokens = None,
    output_tokens: sent.OutputTokens = None,
    requests: sent.Requests = None,
    seconds: sent.Seconds = None,
    depth: sent.Depths = None,
    concurrency: sent.Concurrency = None,
    rate: sent.Rates = None,
    goodput: sent.Goodput = None,
    more: sent.More = None,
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

    workloads = sent.chosen_workloads(context.params)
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
    failed = [failure for cell in result.cells for failure in cell.failures]
    if result.cause or failed:
        raise LeydenError(result.cause or f"{len(failed)} of the requests failed, the first with: {failed[0]}")
    if all(cell.skipped for cell in result.cells):
        raise LeydenError(f"Nothing was measured: {result.cells[0].skipped}. Try --quick.")
