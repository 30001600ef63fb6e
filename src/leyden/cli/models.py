"""leyden pull, verify, models and remove"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from leyden.cli.lab_options import AsJson, screen
from leyden.errors import LeydenError

if TYPE_CHECKING:
    from leyden.hub.receipts import Receipt

HubModel = Annotated[str, typer.Argument(metavar="MODEL", help="owner/model[:QUANT][@revision], or a short name.")]


def _means(model: str, receipt: "Receipt") -> bool:
    """Without a revision, a name means all of them; without a quant, every form."""
    from leyden.hub.receipts import cached_commit
    from leyden.hub.sources import Source

    source, own = Source.parse(model), receipt.manifest
    same = own.commit == cached_commit(source) or own.source.revision == source.revision
    return source.quant in (None, own.source.quant) and (same or (source.revision == "main" and "@" not in model))


def _cached(model: str) -> list["Receipt"]:
    from leyden.hub.receipts import adopt, receipts, repository_folder
    from leyden.hub.sources import Source

    source = Source.parse(model)
    found = [receipt for receipt in receipts(repository_folder(source.repository)) if _means(model, receipt)]
    return found or list(filter(None, [adopt(source)]))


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
    from leyden.hub.locate import progress
    from leyden.hub.receipts import receipts

    found, broken = _cached(model) if model else list(receipts()), []
    if not found:
        raise LeydenError(
            f"{model or 'No model'} has {'not ' if model else ''}been downloaded; `leyden pull` does that."
        )
    for receipt in found:
        source = receipt.manifest.source
        with progress(str(source), receipt.bytes) as advance:
            faults = receipt.damaged(every=True, advance=advance)
        print(f"{source}: {'; '.join(faults) or f'all {len(receipt.manifest.entries)} files are right'}.")
        broken += [f"`leyden pull {source}`"] * bool(faults)
    if broken:
        raise LeydenError(f"{' and '.join(broken)} repairs that.")


def models(as_json: AsJson = False) -> None:
    """List the downloaded models, and the short names."""
    from leyden.hub.receipts import receipts, stamp
    from leyden.hub.sources import pins
    from leyden.lab.report.tables import Row, Table
    from leyden.lab.report.text import print_table

    found = []
    for receipt in receipts():
        manifest = receipt.manifest
        same = all(
            (now := stamp(receipt.folder / e.path)) and now == receipt.stamps.get(e.path) for e in manifest.entries
        )
        found.append(
            {"name": str(manifest.source), "repository": manifest.source.repository, "revision": manifest.commit}
            | {"bytes": receipt.bytes, "licence": manifest.licence, "path": str(receipt.model)}
            | {"state": "verified" if same else "changed"}
        )
    for name, pin in pins().items():
        if all(entry["revision"] != pin["revision"] for entry in found):
            known = {"bytes": pin.get("sizes", {}).get("weights"), "licence": pin.get("licence"), "path": None}
            found.append(
                {
                    "name": name,
                    "repository": pin["repository"],
                    "revision": pin["revision"],
                    **known,
                    "state": "not pulled",
                }
            )
    if as_json:
        print(json.dumps(found, indent=2))
        return
    rows = [
        Row(
            [
                str(e["name"]),
                str(e["revision"])[:12],
                f"{size / 1e9:.2f}" if isinstance(size := e["bytes"], int) else "",
                str(e["licence"] or ""),
                str(e["state"]),
            ]
        )
        for e in found
    ]
    print_table(screen(), Table("", ["Model", "Revision", "GB", "Licence", "State"], rows, range(2, 3)))


def remove(model: HubModel) -> None:
    """Delete a downloaded model's files, and any part of a download."""
    from leyden.hub import download
    from leyden.hub.receipts import repository_folder
    from leyden.hub.sources import Source
    from leyden.runtimes.hosting import users_of
    from leyden.runtimes.services import services

    found, active = _cached(model), [service for service in services() if service.active]
    if users := [name for receipt in found for name in users_of(str(receipt.model), active)]:
        raise LeydenError(f"{model} is being served; run `leyden down {users[0]}` first.")
    freed = download.remove_unfinished(
        repository_folder(Source.parse(model).repository), lambda one: _means(model, one)
    )
    if not (found or freed):
        raise LeydenError(f"{model} has not been downloaded; `leyden models` lists what has.")
    print(f"Removed {model}, which frees {(freed + sum(map(download.remove, found))) / 1e6:,.0f} MB.")
