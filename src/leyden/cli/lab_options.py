"""Options that the lab's commands share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from leyden.lab.workloads import Workload

RESULTS = Path("leyden-lab")

Url = Annotated[str, typer.Argument(metavar="URL", help="Any OpenAI-compatible server.")]
ServedModel = Annotated[str | None, typer.Option(help="Its name in the API.", show_default="the only one served")]
KeyFile = Annotated[Path | None, typer.Option(metavar="FILE", help="The server's key.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder of records.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Extra = Annotated[str | None, typer.Option(metavar="JSON", help="Fields to lay over every request.")]
Silence = Annotated[
    float, typer.Option(min=0.1, max=1e6, metavar="SECONDS", help="The longest wait for a reply's next byte.")
]


def json_object(text: str | None, flag: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise typer.BadParameter("it must be a JSON object.", param_hint=flag)


def listed(values: list[str] | None) -> list[str] | None:
    """An option may be repeated, or list its values with commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()] or None


def workload_kinds() -> "dict[str, type[Workload]]":
    from leyden.extract.workload import Extract
    from leyden.lab.workloads import KINDS

    return KINDS | {Extract.kind: Extract}
