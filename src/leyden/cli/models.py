"""leyden pull, verify, models and remove"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from leyden.cli.lab_options import AsJson
from leyden.cli.options import model_names
from leyden.cli.terminal import screen
from leyden.errors import LeydenError

HubModel = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="owner/model[:QUANT][@revision], or a short name.", autocompletion=model_names
    ),
]


def pull(model: HubModel) -> None:
    """Download a model and verify it, or repair or update it. Prints where it is."""
    from leyden.hub import locate
    from leyden.hub import manifest as hub
    from leyden.hub.sources import Source

    if Path(model).is_absolute() or model.startswith("."):
        raise LeydenError(f"{model} is a path; pull takes a name on the hub, such as owner/model.")
    receipt = locate.pull(hub.manifest(Source.parse(model)))
    manifest = receipt.manifest
    print(
        f"{manifest.source}: {len(manifest.entries)} files of revision {manifest.commit[:12]} are verified, "
        f"{receipt.bytes / 1e6:,.0f} MB. Its licence is {manifest.licence or 'not stated'}.",
        file=sys.stderr,
    )
    print(receipt.model)


def verify(model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="By default all.")] = None) -> None:
    """Hash every file of a downloaded model. Exits with 1 if one is wrong."""
    from leyden.hub.inventory import downloads_of
    from leyden.hub.locate import progress
    from leyden.hub.receipts import receipts

    found = downloads_of(model) if model else list(receipts())
    if not found:
        nothing = f"{model} has not" if model else "No model has"
        raise LeydenError(f"{nothing} been downloaded; `leyden pull` does that.")
    repairs = []
    for receipt in found:
        source = receipt.manifest.source
        with progress(str(source), receipt.bytes) as advance:
            faults = receipt.damaged(every=True, advance=advance)
        print(f"{source}: {'; '.join(faults) or f'all {len(receipt.manifest.entries)} files are right'}.")
        if faults:
            repairs.append(f"`leyden pull {source}`")
    if repairs:
        raise LeydenError(f"{' and '.join(repairs)} repairs that.")


def models(as_json: AsJson = False) -> None:
    """List the downloaded models, the short names, and Ollama's and LM Studio's models."""
    from leyden.hub.inventory import known_models
    from leyden.lab.report.table import Row, Table
    from leyden.lab.report.text import print_table

    found = known_models()
    if as_json:
        print(json.dumps([asdict(model) for model in found], indent=2))
        return
    rows = []
    for model in found:
        gigabytes = "" if model.bytes is None else f"{model.bytes / 1e9:.2f}"
        rows.append(Row([model.name, model.revision[:12], gigabytes, model.licence or "", model.state]))
    print_table(screen(), Table("", ["Model", "Revision", "GB", "Licence", "State"], rows, range(2, 3)))


def remove(model: HubModel) -> None:
    """Delete a downloaded model's files, and any part of a download."""
    from leyden.hub import removal
    from leyden.hub.inventory import downloads_of, stands_for
    from leyden.hub.receipts import repository_folder
    from leyden.hub.sources import Source
    from leyden.runtimes.hosting import users_of
    from leyden.runtimes.services import services

    found = downloads_of(model)
    active = [service for service in services() if service.active]
    if users := [name for receipt in found for name in users_of(str(receipt.model), active)]:
        raise LeydenError(f"{model} is being served; run `leyden down {users[0]}` first.")
    folder = repository_folder(Source.parse(model).repository)
    freed = removal.remove_unfinished(folder, lambda receipt: stands_for(model, receipt))
    if not (found or freed):
        raise LeydenError(f"{model} has not been downloaded; `leyden models` lists what has.")
    for receipt in found:
        freed += removal.remove(receipt)
    print(f"Removed {model}, which frees {freed / 1e6:,.0f} MB.")
