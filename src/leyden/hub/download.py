"""Brings a manifest's files into the hub's cache. A file gets its name there only once its hash is right."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from threading import Event

from leyden.errors import CheckpointError
from leyden.hub.manifest import Entry, Manifest, OutOfReachError, read_from, speaking_to_the_hub
from leyden.hub.receipts import Advance, Receipt, read_receipt, receipt_of, receipts, sha256_if_right, stamp

SPARE_BYTES = 256 << 20
TRIES, FIRST_PAUSE_SECONDS = 5, 0.5  # in a row without a new byte; the pause doubles
_AT_ONCE = 4


def _size(path: Path) -> int:
    return (stamp(path) or [0])[0]


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Make room, and the same command resumes" if error.errno == errno.ENOSPC else "HF_HOME moves the cache"
        raise CheckpointError(f"{folder} cannot be written: {error.strerror}. {advice}.") from None


def nearest(folder: Path) -> Path:
    """Itself, or the closest folder above it that exists."""
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110


def require_disk(folder: Path, needed: int, what: object) -> None:
    existing = nearest(folder)
    if needed and needed + SPARE_BYTES > (free := shutil.disk_usage(existing).free):
        raise CheckpointError(
            f"{what} needs {(needed + SPARE_BYTES) / 1e9:.1f} GB of disk, and {existing} has {free / 1e9:.1f} GB free."
        )


class Download:
    def __init__(self, manifest: Manifest, advance: Advance = int) -> None:
        self.receipt, self._advance, self._stopped = Receipt(manifest), advance, Event()
        earlier = receipt_of(manifest.source.at(manifest.commit))
        self._known = {e.path: (e, earlier.stamps.get(e.path)) for e in earlier.manifest.entries} if earlier else {}

    def _blob(self, entry: Entry) -> Path:
        return self.receipt.root / "blobs" / entry.blob

    def _partial(self, entry: Entry) -> Path:
        return self.receipt.root / "blobs" / f"{entry.blob}.incomplete"

    def missing_bytes(self) -> int:
        folder, entries = self.receipt.folder, self.receipt.manifest.entries
        held = (max(map(_size, (folder / e.path, self._blob(e), self._partial(e)))) for e in entries)
        return sum(max(0, entry.bytes - size) for entry, size in zip(entries, held, strict=True))

    def _receive(self, entry: Entry) -> None:
        manifest, partial, failures = self.receipt.manifest, self._partial(entry), 0
        with partial.open("ab", buffering=0) as file:
            while (before := file.tell()) < entry.bytes:
                try:
                    with speaking_to_the_hub(manifest.source):
                        for data in read_from(manifest.source, manifest.commit, entry.path, before):
                            self._write(file.write, data, entry.bytes - file.tell())
                            if file.tell() >= entry.bytes:
                                break
                    fault = CheckpointError(f"The hub ends {entry.path} of {manifest.source} early.")
                except OutOfReachError as error:
                    fault = error
                failures = 0 if file.tell() > before else failures + 1
                if failures == TRIES:
                    raise CheckpointError(f"{fault} What has arrived is kept, and the same command resumes.")
                time.sleep(FIRST_PAUSE_SECONDS * 2 ** (failures - 1) if failures else 0)
            os.fsync(file.fileno())

    def _write(self, write: Callable[[bytes], int], data: bytes, room: int) -> None:
        if self._stopped.is_set():
            raise CheckpointError("The download was stopped.")
        data = data[:room]
        with _writing(self.receipt.root):  # or it would be taken for the hub's fault
            while data:
                self._advance(written := write(data))
                data = data[written:]

    def _fetch(self, entry: Entry) -> Entry:
        from filelock import FileLock

        link, blob, partial = self.receipt.folder / entry.path, self._blob(entry), self._partial(entry)
        known, stamped = self._known.get(entry.path, (entry, None))
        if stamped and stamped == stamp(link) and known.blob == entry.blob and entry.sha256 in (None, known.sha256):
            self._advance(entry.bytes)
            return known
        if sha256 := sha256_if_right(link, entry, self._advance):
            return replace(entry, sha256=sha256)
        lock = self.receipt.root.parent / ".locks" / self.receipt.root.name / f"{entry.blob}.lock"
        for folder in (link.parent, blob.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):  # the one that the hub's client takes
            just_hashed = link.exists() and link.resolve() == blob.resolve()
            sha256 = None if just_hashed else sha256_if_right(blob, entry, self._advance)
            for _ in range(0 if sha256 else 2):  # the part that was kept may be what is wrong
                self._advance(_size(partial))
                self._receive(entry)
                if sha256 := sha256_if_right(partial, entry, int):
                    partial.replace(blob)
                    break
                partial.unlink()
                self._advance(-entry.bytes)
            if not sha256:
                raise CheckpointError(
                    f"{entry.path} of {self.receipt.manifest.source} arrived twice with the wrong hash."
                )
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
        return replace(entry, sha256=sha256)

    def _stamped(self, entry: Entry) -> Entry:
        verified = self._fetch(entry)
        self.receipt.stamps[entry.path] = stamp(self.receipt.folder / entry.path)
        return verified

    def run(self) -> Receipt:
        manifest, root = self.receipt.manifest, self.receipt.root
        with _writing(self.receipt.root):
            require_disk(root, self.missing_bytes(), manifest.source)
            self.receipt.save(mark := self.receipt.path.with_suffix(".unfinished"))
            pool = ThreadPoolExecutor(_AT_ONCE)
            try:
                futures = [pool.submit(self._stamped, entry) for entry in manifest.entries]
                for future in as_completed(futures):
                    future.result()
            finally:
                self._stopped.set()
                pool.shutdown(cancel_futures=True)
            entries = [future.result() for future in futures]
            stamps = {entry.path: self.receipt.stamps[entry.path] for entry in entries}
            (receipt := Receipt(replace(manifest, entries=entries), stamps)).save()
            mark.unlink(missing_ok=True)
            if not manifest.commit.startswith(manifest.source.revision):
                with suppress(OSError):
                    (reference := root / "refs" / manifest.source.revision).parent.mkdir(parents=True, exist_ok=True)
                    reference.write_text(manifest.commit)
        return receipt


def remove(receipt: Receipt) -> int:
    """A model's files, but none that another revision shares. Gives the bytes that this frees."""
    root, manifest = receipt.root, receipt.manifest
    with _writing(root):
        before = sum(path.lstat().st_size for path in root.rglob("*") if not path.is_dir())
        receipt.path.unlink(missing_ok=True)
        others = {other.folder / entry.path for other in receipts(root) for entry in other.manifest.entries}
        for entry in (entry for entry in manifest.entries if receipt.folder / entry.path not in others):
            (receipt.folder / entry.path).unlink(missing_ok=True)
        used = {path.resolve().name for path in root.glob("snapshots/**/*") if path.is_symlink()}
        for name in {entry.blob for entry in manifest.entries} - used:
            for path in root.glob(f"blobs/{name}*"):
                path.unlink()
        if not any(path.is_symlink() or path.is_file() for path in receipt.folder.rglob("*")):
            shutil.rmtree(receipt.folder, ignore_errors=True)
            for reference in (path for path in root.glob("refs/**/*") if path.is_file()):
                if reference.read_text().strip() == manifest.commit:
                    reference.unlink()
        paused = set(root.glob("leyden/*.unfinished")) - {receipt.path.with_suffix(".unfinished")}
        if not (paused or any(root.glob("snapshots/*"))):
            shutil.rmtree(root)
        return before - sum(path.lstat().st_size for path in root.rglob("*") if not path.is_dir())


def remove_unfinished(root: Path, meant: Callable[[Receipt], bool]) -> int:
    """What interrupted downloads have left. Gives the bytes that this frees."""
    freed = 0
    with _writing(root):
        for mark in list(root.glob("leyden/*.unfinished")):
            if (receipt := read_receipt(mark)) and meant(receipt):
                freed += 0 if receipt.path.exists() else remove(receipt)
                mark.unlink(missing_ok=True)
    return freed
