"""The models that can be run without a download, and which of them a name or a part of one stands for."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from leyden.errors import CheckpointError
from leyden.hub import lm_studio, ollama
from leyden.hub.receipts import Receipt, cached_commit, receipts
from leyden.hub.sources import Source, pins

_MOST_LISTED = 12


@dataclass(frozen=True)
class Downloaded:
    name: str
    path: Path
    aliases: tuple[str, ...] = ()  # other names that users know it by


def _from_the_hub(receipt: Receipt) -> Downloaded:
    source, commit = receipt.manifest.source, receipt.manifest.commit
    if cached_commit(source) not in (None, commit):  # a later pull has moved the name to another revision
        source = source.at(commit)
    aliases = [source.at(commit).short_name, str(Source(source.repository, quant=source.quant))]
    return Downloaded(str(source), receipt.model, tuple(filter(None, aliases)))


def downloaded() -> list[Downloaded]:
    """In order of their names. Where two have the same, Leyden's own download counts."""
    found = [_from_the_hub(receipt) for receipt in receipts()]
    found += [Downloaded(name, path, (name.removesuffix(":latest"),)) for name, path in ollama.models().items()]
    found += [Downloaded(name, path) for name, path in lm_studio.models().items()]
    by_name: dict[str, Downloaded] = {}
    for model in found:
        by_name.setdefault(model.name.lower(), model)
    return [by_name[name] for name in sorted(by_name)]


def listed(names: Collection[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(sorted(names)[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def only_match(part: str, names: Collection[str]) -> str | None:
    """The name that is `part`, or else the only one that holds it. Case makes no difference."""
    equal = [name for name in names if name.lower() == part.lower()]
    matches = equal[:1] or [name for name in names if part.lower() in name.lower()]
    if len(matches) > 1:
        raise CheckpointError(f"{part} is a part of several models' names: {listed(matches)}.")
    return matches[0] if matches else None


def full_name(given: str) -> str:
    """What already names a folder, a file or a model stays as it is, so that no download changes its meaning."""
    if not given or "/" in given or given.startswith("~") or given.endswith(".gguf") or os.path.lexists(given):
        return given
    if given.lower().partition("@")[0].partition(":")[0] in pins() or ollama.find(given):
        return given
    return only_match(given, [model.name for model in downloaded()]) or given
