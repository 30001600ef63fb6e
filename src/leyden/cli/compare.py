"""leyden compare"""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from leyden.cli import workload_options as sent
from leyden.cli.lab_options import RESULTS, AsJson, Extra, Output, json_object, workload_kinds
from leyden.cli.options import given_options, service_names
from leyden.cli.terminal import bars, run, screen
from leyden.errors import LeydenError

if TYPE_CHECKING:
    from leyden.lab.arms import Arm
    from leyden.lab.plan import Plan
    from leyden.lab.report.study import Study

T = TypeVar("T")
_FOR_A_PLAN = {"--output", "--starts", "--retry", "--json"}
_QUICK_PATIENCE_SECONDS = 5
_EACH = "Once for all servers, or once for each."


def _for_each(values: list[T] | None, count: int, flag: str) -> list[T | None]:
    if values and len(values) not in (1, count):
        raise typer.BadParameter(f"give it once, or {count} times.", param_hint=flag)
    return [*values] * (count // len(values)) if values else [None] * count


def _arms(servers: list[str], models: list[str | None], keys: list[Path | None], extra: dict[str, Any]) -> list["Arm"]:
    from leyden.cli.addresses import address_of
    from leyden.lab.arms import Arm
    from leyden.lab.settings import parse

    arms: list[Arm] = []
    for server, model, key_file in zip(servers, models, keys, strict=True):
        is_a_url = "://" in server or server.rpartition(":")[2].partition("/")[0].isdigit()
        address = address_of(server, None, key_file) if is_a_url else address_of(None, server, None)
        name = address.url.partition("://")[2] if is_a_url else server
        if len(set(models)) > 1:
            name = str(model) if len(set(models)) == len(models) else f"{model} at {name}"
        name = name[-90:]
        if any(arm.name == name for arm in arms):
            name += f" ({len(arms) + 1})"
        settings = {"name": name, "url": address.url, "model": model, "api_key_file": address.key_file, "extra": extra}
        arms.append(parse(Arm, settings, server))
    return arms


def _plan_for_servers(arms: list["Arm"], options: dict[str, Any]) -> "Plan":
    """Its title has the time, so it never resumes: the same address may hold another server by now."""
    from leyden.lab.guard import GuardSettings
    from leyden.lab.plan import Plan
    from leyden.lab.settings import parse

    settings = {"title": time.strftime("Comparison of %Y-%m-%d %H:%M:%S"), "guard": "record", "arms": arms}
    check = GuardSettings(patience=_QUICK_PATIENCE_SECONDS, max_tokens=1024) if options["quick"] else GuardSettings()
    return parse(Plan, settings | {"check": check, "workloads": sent.chosen_workloads(options)}, "compare")


async def _require_answers(arms: list["Arm"]) -> None:
    """A wrong address or key is not worth a record."""
    from leyden.client.http import Client
    from leyden.client.runtime import identify

    for arm in arms:
        async with Client(arm.target(arm.address(0))) as client:
            await identify(client)


def _as_json(study: "Study") -> dict[str, Any]:
    from leyden.lab.analysis.fidelity import fidelities

    evidence = study.evidence
    fields = {"id", "arm", "slot", "outcome", "cause", "guard"}
    figures = ("unit", "same_replies", "first_difference", "agreement", "divergence")
    fidelity = [
        {"cell": name, "arm": arm, "reference": evidence.arms[0]} | {key: getattr(one, key) for key in figures}
        for name, cell in evidence.cells.items()
        if cell.kind == "fidelity"
        for arm, one in fidelities(evidence, name)[1].items()
    ]
    return {
        "comparison": study.id,
        "runs": [record.model_dump(mode="json", include=fields) for record in evidence.runs],
        "claims": [claim.model_dump(mode="json") for claim in study.findings],
        "broken": {arm: fault for arm in evidence.arms if (fault := evidence.fault(arm))},
        "fidelity": fidelity,
    }


def compare(
    context: typer.Context,
    given: Annotated[
        list[str],
        typer.Argument(
            metavar="PLAN | SERVER...",
            help="A TOML file of arms and workloads; or two or more URLs or names of services.",
            autocompletion=service_names,
        ),
    ],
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
    model: Annotated[list[str] | None, typer.Option(help=f"Its name in the API. {_EACH}")] = None,
    api_key_file: Annotated[list[Path] | None, typer.Option(metavar="FILE", help=f"The key. {_EACH}")] = None,
    extra: Extra = None,
    output: Output = RESULTS,
    starts: Annotated[
        int | None, typer.Option(min=1, max=100, help="Of each arm.", show_default="the plan's, or 3")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Make again a plan's runs that went wrong.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare set-ups on a workload, and recommend one. Exits with 1 if one of them is broken."""
    from leyden.lab import compare as protocol
    from leyden.lab.plan import read_plan
    from leyden.lab.records.folder import RecordFolder
    from leyden.lab.report.study import studies
    from leyden.lab.report.text import print_study, printable

    has_a_plan = len(given) == 1
    if has_a_plan and "://" in given[0]:
        raise typer.BadParameter("give a second server; `leyden bench` measures one.", param_hint="SERVER")
    if has_a_plan and (misplaced := given_options(context).keys() - _FOR_A_PLAN):
        raise typer.BadParameter("a plan has this in its file.", param_hint=min(misplaced))
    if has_a_plan:
        plan = read_plan(Path(given[0]), workload_kinds())
    else:
        models, keys = _for_each(model, len(given), "--model"), _for_each(api_key_file, len(given), "--api-key-file")
        plan = _plan_for_servers(_arms(given, models, keys, json_object(extra, "--extra")), context.params)
        run(_require_answers(plan.arms))
    store = RecordFolder(output)
    plan = plan.model_copy(update={"starts": starts or plan.starts})
    with bars() as progress:
        interrupted = "Interrupted. The same command resumes." if has_a_plan else "Interrupted."
        run(protocol.compare(plan, store, progress, retry), interrupted)
    study = next(study for study in studies(store) if study.id == plan.id())
    if as_json:
        print(json.dumps(_as_json(study), indent=2))
    else:
        print_study(screen(), study, leave_out=("Runs", "Configurations"))
    print(f"The records are in {store.folder}; `leyden report` turns them into a page.", file=sys.stderr)
    advice = " Once the cause is put right, --retry makes those runs again." if has_a_plan else ""
    if broken := [f"{arm} {fault}." for arm in study.evidence.arms if (fault := study.evidence.fault(arm))]:
        raise LeydenError(printable(" ".join(broken) + advice))
    if not any(study.evidence.measured(name) for name in study.evidence.cells):
        raise LeydenError(f"No arm gave a result; try --quick, or shorter prompts.{advice}")
