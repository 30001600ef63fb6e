"""The options with which bench and compare say what to send."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from leyden.cli.lab_options import listed, workload_kinds
from leyden.errors import LeydenError

if TYPE_CHECKING:
    from leyden.lab.workloads import Workload

_QUICK = ["depth", "sweep", "replay"]
_PANEL = "What is sent"


def _option(metavar: str, meaning: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=meaning, show_default=False, rich_help_panel=_PANEL)


Kinds = Annotated[
    list[str] | None,
    _option("KIND", "depth, sweep, rate, capacity, replay, fidelity, tau2 or extract.", "--workload", "-w"),
]
TraceFile = Annotated[Path | None, _option("FILE", "Replay Mooncake, ShareGPT, a batch file or plain prompts.")]
BlockTokens = Annotated[int | None, _option("N", "That a trace's hash id stands for, if its lengths do not show it.")]
Quick = Annotated[bool, typer.Option("--quick", help="Sizes that suit a laptop.", rich_help_panel=_PANEL)]
PromptTokens = Annotated[int | None, _option("N", "Of each prompt.")]
OutputTokens = Annotated[int | None, _option("N", "Of each reply.")]
Requests = Annotated[int | None, _option("N", "In each cell.")]
Seconds = Annotated[float | None, _option("N", "Of each cell, in place of a number of requests.")]
Depths = Annotated[list[str] | None, _option("N,...", "Tokens of context.")]
Concurrency = Annotated[list[str] | None, _option("N,...", "Streams at once.")]
Rates = Annotated[list[str] | None, _option("R,...", "Requests a second.")]
Goodput = Annotated[str | None, _option("TARGETS", "That a request must meet, such as ttft_ms:500,itl_ms:50.")]
More = Annotated[list[str] | None, _option("NAME=VALUE", "Any other setting.", "--set")]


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


def chosen_workloads(options: dict[str, Any]) -> list["Workload"]:
    """From a command's parameters, which have these names in both."""
    settings = {
        "file": options["trace"],
        "quick": options["quick"] or None,
        "depths": _one_or_more(options["depth"]),
        "concurrency": _one_or_more(options["concurrency"]),
        "rates": _one_or_more(options["rate"]),
        "targets": options["goodput"],
        **{name: options[name] for name in ("requests", "prompt_tokens", "output_tokens", "seconds", "block_tokens")},
        **_assigned(options["more"] or []),
    }
    kinds = listed(options["workload"]) or []
    if options["trace"] and kinds != ["fidelity"]:
        kinds.append("trace")
    if not kinds:  # an option implies the workload that it belongs to
        kinds = [
            kind for kind, name in (("depth", "depth"), ("sweep", "concurrency"), ("rate", "rate")) if options[name]
        ]
    if not kinds:
        kinds = _QUICK if options["quick"] else ["depth"]
    return _workloads(
        list(dict.fromkeys(kinds)), {name: value for name, value in settings.items() if value is not None}
    )
