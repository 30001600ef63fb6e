"""Which models are on this machine, and which of them a name stands for."""

from dataclasses import dataclass

from leyden.checkpoint.gguf.discovery import part_paths
from leyden.hub import lm_studio, ollama
from leyden.hub.receipts import Receipt, adopt, cached_commit, receipts, repository_folder, stamp
from leyden.hub.sources import Source, pins


@dataclass(frozen=True)
class KnownModel:
    """`leyden models --json` prints these fields."""

    name: str
    repository: str
    revision: str
    bytes: int | None
    licence: str | None
    path: str | None
    state: str  # verified, changed, not pulled, in Ollama or in LM Studio


def stands_for(name: str, receipt: Receipt) -> bool:
    """Without a revision, a name means all of them; without a quant, every form."""
    asked, manifest = Source.parse(name), receipt.manifest
    any_revision = asked.revision == "main" and "@" not in name
    same_revision = manifest.commit == cached_commit(asked) or manifest.source.revision == asked.revision
    return asked.quant in (None, manifest.source.quant) and (same_revision or any_revision)


def downloads_of(name: str) -> list[Receipt]:
    source = Source.parse(name)
    found = [receipt for receipt in receipts(repository_folder(source.repository)) if stands_for(name, receipt)]
    if not found and (adopted := adopt(source)):
        return [adopted]
    return found


def _is_untouched(receipt: Receipt) -> bool:
    for entry in receipt.manifest.entries:
        now = stamp(receipt.folder / entry.path)
        if not now or now != receipt.stamps.get(entry.path):
            return False
    return True


def known_models() -> list[KnownModel]:
    """Those that are downloaded, the short names that are not, and those of other programs."""
    found = [
        KnownModel(
            name=str(receipt.manifest.source),
            repository=receipt.manifest.source.repository,
            revision=receipt.manifest.commit,
            bytes=receipt.bytes,
            licence=receipt.manifest.licence,
            path=str(receipt.model),
            state="verified" if _is_untouched(receipt) else "changed",
        )
        for receipt in receipts()
    ]
    for name, pin in pins().items():
        if all(model.revision != pin["revision"] for model in found):
            size = pin.get("sizes", {}).get("weights") or pin.get("bytes")
            found.append(
                KnownModel(name, pin["repository"], pin["revision"], size, pin.get("licence"), None, "not pulled")
            )
    for program, files in (("Ollama", ollama.models()), ("LM Studio", lm_studio.models())):
        for name, file in files.items():
            size = sum(part.stat().st_size for part in part_paths(file) if part.exists())
            found.append(KnownModel(name, "", "", size, None, str(file), f"in {program}"))
    return found
