"""What has been verified in the hub's cache. A receipt lies beside its model, and so goes when that does."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from leyden.checkpoint.files import read_json
from leyden.checkpoint.safetensors import INDEX
from leyden.errors import CheckpointError, LeydenError
from leyden.files import write_whole
from leyden.hub.manifest import Entry, Manifest, needed, shards_of
from leyden.hub.sources import Source

VERSION = 1
Advance = Callable[[int], object]  # is told of each run of bytes


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def repository_folder(repository: str) -> Path:
    return cache_folder() / f"models--{repository.replace('/', '--')}"


def sha256_if_right(path: Path, entry: Entry, advance: Advance) -> str | None:
    sha256, git = hashlib.sha256(), hashlib.sha1(b"blob %d\0" % entry.bytes)
    with suppress(OSError), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == entry.bytes:
            while data := file.read(8 << 20):
                for digest in (sha256,) if entry.sha256 else (sha256, git):
                    digest.update(data)
                advance(len(data))
            right = sha256.hexdigest() == entry.sha256 if entry.sha256 else git.hexdigest() == entry.blob
            return sha256.hexdigest() if right else None
    return None


def stamp(path: Path) -> list[int] | None:
    """The change time is there since the modification time can be set back."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass
class Receipt:
    manifest: Manifest
    stamps: dict[str, list[int] | None] = field(default_factory=dict)  # of each file, when its hash was right
    adopted: bool = False  # its list of files is the cache's, since the hub could not be asked

    @property
    def root(self) -> Path:
        return repository_folder(self.manifest.source.repository)

    @property
    def folder(self) -> Path:
        return self.root / "snapshots" / self.manifest.commit

    @property
    def model(self) -> Path:
        """What a runtime is given: the folder, or the first part of a GGUF."""
        return self.folder / self.manifest.gguf_parts[0].path if self.manifest.source.quant else self.folder

    @property
    def path(self) -> Path:
        return self.root / "leyden" / f"{self.manifest.commit}-{self.manifest.source.quant or 'safetensors'}.json"

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.manifest.entries)

    def save(self, path: Path | None = None) -> None:
        with suppress(LeydenError):  # a cache may be read-only; it is then hashed at each start
            write_whole(path or self.path, json.dumps({"version": VERSION} | asdict(self), indent=1))

    def damaged(self, every: bool, advance: Advance = int) -> list[str]:
        """Hashes `every` file, or only those whose size or time has changed."""
        before, faults = dict(self.stamps), []
        for entry in self.manifest.entries:
            now = stamp(self.folder / entry.path)
            if every or now is None or now != self.stamps.get(entry.path):
                right = sha256_if_right(self.folder / entry.path, entry, advance)
                self.stamps[entry.path] = now if right else None
                faults += [] if right else [f"{entry.path} is {'altered' if now else 'missing'}"]
        if self.stamps != before and (not faults or self.path.exists()):
            self.save()
        return faults

    def require_intact(self) -> "Receipt":
        if faults := self.damaged(every=False):
            source = self.manifest.source
            raise CheckpointError(f"In {source}, {' and '.join(faults[:3])}; `leyden pull {source}` repairs it.")
        return self


def read_receipt(path: Path) -> Receipt | None:
    """A receipt that cannot be read is made again from the files."""
    try:
        given = json.loads(path.read_bytes())
        fields = given["manifest"] | {"source": Source(**given["manifest"]["source"])}
        manifest = Manifest(**fields | {"entries": [Entry(**entry) for entry in fields["entries"]]})
        return Receipt(manifest, dict(given["stamps"]), given["adopted"]) if given["version"] == VERSION else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def receipts(root: Path | None = None) -> Iterator[Receipt]:
    """Of one repository's folder, or of all."""
    paths = root.glob("leyden/*.json") if root else cache_folder().glob("models--*/leyden/*.json")
    return filter(None, map(read_receipt, sorted(paths)))


def cached_commit(source: Source) -> str | None:
    if re.fullmatch("[0-9a-f]{40}", source.revision):
        return source.revision
    root = repository_folder(source.repository)
    with suppress(OSError):
        return (root / "refs" / source.revision).read_text().strip()
    begun = [
        path.name
        for path in root.glob("snapshots/*")
        if len(source.revision) >= 7 and path.name.startswith(source.revision)
    ]
    return begun[0] if len(begun) == 1 else None


def receipt_of(source: Source) -> Receipt | None:
    wanted = (cached_commit(source), source.quant)
    found = receipts(repository_folder(source.repository))
    return next(
        (receipt for receipt in found if (receipt.manifest.commit, receipt.manifest.source.quant) == wanted), None
    )


def adopt(source: Source) -> Receipt | None:
    """Without the hub, for what another program has downloaded: the cache names each file by its hash."""
    folder = repository_folder(source.repository) / "snapshots" / (commit := cached_commit(source) or "none")
    links = {
        path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_symlink() and path.exists()
    }
    try:
        shards = shards_of(read_json(folder / INDEX)) if INDEX in links and not source.quant else []
        paths = needed(source, list(links), shards)
    except CheckpointError:
        return None
    parts = [int(found[1]) for path in paths if (found := re.search(r"-of-(\d{5})\.(gguf|safetensors)$", path))]
    wanted = [] if source.quant else [*shards, *source.pin.get("files", ())]
    if (
        not set(wanted) <= set(links)
        or len(parts) < max(parts, default=0)
        or any(folder.parents[1].glob(f"leyden/{commit}-*.unfinished"))
    ):
        return None
    entries = []
    for path in paths:
        blob, (_, pinned) = links[path].readlink().name, source.pin.get("files", {}).get(path, (0, None))
        entries.append(Entry(path, links[path].stat().st_size, blob, pinned or (blob if len(blob) == 64 else None)))
    return Receipt(Manifest(source, commit, entries, source.pin.get("licence")), adopted=True)
