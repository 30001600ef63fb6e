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
_SHORTEST_COMMIT = 7  # characters of an abbreviated one
_NUMBERED = re.compile(r"-of-(\d{5})\.(gguf|safetensors)$")
Advance = Callable[[int], object]  # is told of each run of bytes


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def repository_folder(repository: str) -> Path:
    return cache_folder() / f"models--{repository.replace('/', '--')}"


def no_progress(count: int) -> None:
    """The `Advance` for when nobody watches."""


def sha256_if_right(path: Path, entry: Entry, advance: Advance) -> str | None:
    """An entry whose SHA-256 is not known is checked by git's hash of it."""
    sha256 = hashlib.sha256()
    git = hashlib.sha1(b"blob %d\0" % entry.bytes)
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != entry.bytes:
                return None
            while data := file.read(8 << 20):
                sha256.update(data)
                if not entry.sha256:
                    git.update(data)
                advance(len(data))
    except OSError:
        return None
    right = sha256.hexdigest() == entry.sha256 if entry.sha256 else git.hexdigest() == entry.blob
    return sha256.hexdigest() if right else None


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

    def damaged(self, every: bool, advance: Advance = no_progress) -> list[str]:
        """Hashes `every` file, or only those whose size or time has changed."""
        before = dict(self.stamps)
        faults = []
        for entry in self.manifest.entries:
            now = stamp(self.folder / entry.path)
            if every or now is None or now != self.stamps.get(entry.path):
                right = sha256_if_right(self.folder / entry.path, entry, advance)
                self.stamps[entry.path] = now if right else None
                if not right:
                    faults.append(f"{entry.path} is {'altered' if now else 'missing'}")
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
    if len(source.revision) < _SHORTEST_COMMIT:
        return None
    commits = [path.name for path in root.glob("snapshots/*") if path.name.startswith(source.revision)]
    return commits[0] if len(commits) == 1 else None


def receipt_of(source: Source) -> Receipt | None:
    commit = cached_commit(source)
    for receipt in receipts(repository_folder(source.repository)):
        if receipt.manifest.commit == commit and receipt.manifest.source.quant == source.quant:
            return receipt
    return None


def adopt(source: Source) -> Receipt | None:
    """Without the hub, for what another program has downloaded: the cache names each file by its hash."""
    commit = cached_commit(source)
    if not commit:
        return None
    root = repository_folder(source.repository)
    folder = root / "snapshots" / commit
    links = {
        path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_symlink() and path.exists()
    }
    try:
        shards = shards_of(read_json(folder / INDEX)) if INDEX in links and not source.quant else []
        paths = needed(source, list(links), shards)
    except CheckpointError:
        return None

    pinned = source.pin.get("files", {})
    lacks_a_listed_file = not source.quant and not all(path in links for path in (*shards, *pinned))
    interrupted = any(root.glob(f"leyden/{commit}-*.unfinished"))
    if lacks_a_listed_file or _lacks_a_numbered_file(paths) or interrupted:
        return None

    entries = []
    for path in paths:
        blob = links[path].readlink().name
        sha256 = blob if len(blob) == 64 else None
        if path in pinned:
            _, sha256 = pinned[path]
        entries.append(Entry(path, links[path].stat().st_size, blob, sha256))
    return Receipt(Manifest(source, commit, entries, source.pin.get("licence")), adopted=True)


def _lacks_a_numbered_file(paths: list[str]) -> bool:
    """Whether names such as model-00001-of-00003.safetensors announce more files than there are."""
    totals = [int(found[1]) for found in map(_NUMBERED.search, paths) if found]
    return len(totals) < max(totals, default=0)
