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
from leyden.hub.receipts import (
    Advance,
    Receipt,
    no_progress,
    read_receipt,
    receipt_of,
    receipts,
    sha256_if_right,
    stamp,
)

SPARE_BYTES = 256 << 20
TRIES = 5  # in a row without a new byte
FIRST_PAUSE_SECONDS = 0.5  # it doubles with each of those
_AT_ONCE = 4


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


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
    if not needed:
        return
    existing = nearest(folder)
    free = shutil.disk_usage(existing).free
    if needed + SPARE_BYTES > free:
        raise CheckpointError(
            f"{what} needs {(needed + SPARE_BYTES) / 1e9:.1f} GB of disk, and {existing} has {free / 1e9:.1f} GB free."
        )


class Download:
    def __init__(self, manifest: Manifest, advance: Advance = no_progress) -> None:
        self.receipt = Receipt(manifest)
        self._advance = advance
        self._stopped = Event()
        self._earlier = receipt_of(manifest.source.at(manifest.commit))

    def _blob(self, entry: Entry) -> Path:
        return self.receipt.root / "blobs" / entry.blob

    def _partial(self, entry: Entry) -> Path:
        return self.receipt.root / "blobs" / f"{entry.blob}.incomplete"

    def missing_bytes(self) -> int:
        missing = 0
        for entry in self.receipt.manifest.entries:
            places = (self.receipt.folder / entry.path, self._blob(entry), self._partial(entry))
            held = max(map(_size, places))
            missing += max(0, entry.bytes - held)
        return missing

    def _receive(self, entry: Entry) -> None:
        """Completes its partial file."""
        manifest = self.receipt.manifest
        failures = 0
        with self._partial(entry).open("ab", buffering=0) as file:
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
                if file.tell() > before:
                    failures = 0
                    continue
                failures += 1
                if failures == TRIES:
                    raise CheckpointError(f"{fault} What has arrived is kept, and the same command resumes.")
                time.sleep(FIRST_PAUSE_SECONDS * 2 ** (failures - 1))
            os.fsync(file.fileno())

    def _write(self, write: Callable[[bytes], int], data: bytes, room: int) -> None:
        if self._stopped.is_set():
            raise CheckpointError("The download was stopped.")
        data = data[:room]
        with _writing(self.receipt.root):  # or it would be taken for the hub's fault
            while data:
                written = write(data)
                self._advance(written)
                data = data[written:]

    def _verified_earlier(self, entry: Entry) -> Entry | None:
        """As an earlier receipt has it, if that is of the same content and the file has not changed since."""
        if self._earlier is None:
            return None
        stamped = self._earlier.stamps.get(entry.path)
        if not stamped or stamped != stamp(self.receipt.folder / entry.path):
            return None
        for known in self._earlier.manifest.entries:
            if known.path == entry.path and known.blob == entry.blob and entry.sha256 in (None, known.sha256):
                return known
        return None

    def _fetch(self, entry: Entry) -> Entry:
        """The entry with its SHA-256, once its file is in place and right."""
        from filelock import FileLock

        if known := self._verified_earlier(entry):
            self._advance(entry.bytes)
            return known
        link = self.receipt.folder / entry.path
        if sha256 := sha256_if_right(link, entry, self._advance):
            return replace(entry, sha256=sha256)
        blob = self._blob(entry)
        lock = self.receipt.root.parent / ".locks" / self.receipt.root.name / f"{entry.blob}.lock"
        for folder in (link.parent, blob.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):  # the one that the hub's client takes
            just_hashed = link.exists() and link.resolve() == blob.resolve()
            if not just_hashed:
                sha256 = sha256_if_right(blob, entry, self._advance)
            if not sha256:
                sha256 = self._download_blob(entry)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
        return replace(entry, sha256=sha256)

    def _download_blob(self, entry: Entry) -> str:
        """Gives its SHA-256."""
        partial = self._partial(entry)
        for _ in range(2):  # the part that was kept may be what is wrong
            self._advance(_size(partial))
            self._receive(entry)
            if sha256 := sha256_if_right(partial, entry, no_progress):
                partial.replace(self._blob(entry))
                return sha256
            partial.unlink()
            self._advance(-entry.bytes)
        raise CheckpointError(f"{entry.path} of {self.receipt.manifest.source} arrived twice with the wrong hash.")

    def _fetch_and_stamp(self, entry: Entry) -> Entry:
        verified = self._fetch(entry)
        self.receipt.stamps[entry.path] = stamp(self.receipt.folder / entry.path)
        return verified

    def _fetch_all(self) -> list[Entry]:
        """The first failure stops the others."""
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            futures = [pool.submit(self._fetch_and_stamp, entry) for entry in self.receipt.manifest.entries]
            for future in as_completed(futures):
                future.result()
        finally:
            self._stopped.set()
            pool.shutdown(cancel_futures=True)
        return [future.result() for future in futures]

    def run(self) -> Receipt:
        manifest = self.receipt.manifest
        root = self.receipt.root
        unfinished = self.receipt.path.with_suffix(".unfinished")  # tells a later command what was being fetched
        with _writing(root):
            require_disk(root, self.missing_bytes(), manifest.source)
            self.receipt.save(unfinished)
            entries = self._fetch_all()
            stamps = {entry.path: self.receipt.stamps[entry.path] for entry in entries}
            receipt = Receipt(replace(manifest, entries=entries), stamps)
            receipt.save()
            unfinished.unlink(missing_ok=True)
        if not manifest.commit.startswith(manifest.source.revision):  # it is a branch or a tag
            reference = root / "refs" / manifest.source.revision
            with suppress(OSError):
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(manifest.commit)
        return receipt


def remove(receipt: Receipt) -> int:
    """A model's files, but none that another revision shares. Gives the bytes that this frees."""
    root = receipt.root
    with _writing(root):
        before = _bytes_under(root)
        receipt.path.unlink(missing_ok=True)
        _remove_links(receipt)
        _remove_unused_blobs(receipt)
        if not any(path.is_symlink() or path.is_file() for path in receipt.folder.rglob("*")):
            _remove_snapshot(receipt)
        other_downloads = set(root.glob("leyden/*.unfinished")) - {receipt.path.with_suffix(".unfinished")}
        if not other_downloads and not any(root.glob("snapshots/*")):
            shutil.rmtree(root)
        return before - _bytes_under(root)


def _bytes_under(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def _remove_links(receipt: Receipt) -> None:
    of_others = {other.folder / entry.path for other in receipts(receipt.root) for entry in other.manifest.entries}
    for entry in receipt.manifest.entries:
        link = receipt.folder / entry.path
        if link not in of_others:
            link.unlink(missing_ok=True)


def _remove_unused_blobs(receipt: Receipt) -> None:
    used = {path.resolve().name for path in receipt.root.glob("snapshots/**/*") if path.is_symlink()}
    for name in {entry.blob for entry in receipt.manifest.entries} - used:
        for path in receipt.root.glob(f"blobs/{name}*"):  # with any partial file
            path.unlink()


def _remove_snapshot(receipt: Receipt) -> None:
    """Its folder, and the branches and tags that point to it."""
    shutil.rmtree(receipt.folder, ignore_errors=True)
    for reference in receipt.root.glob("refs/**/*"):
        if reference.is_file() and reference.read_text().strip() == receipt.manifest.commit:
            reference.unlink()


def remove_unfinished(root: Path, meant: Callable[[Receipt], bool]) -> int:
    """What interrupted downloads have left. Gives the bytes that this frees."""
    freed = 0
    with _writing(root):
        for mark in list(root.glob("leyden/*.unfinished")):
            if (receipt := read_receipt(mark)) and meant(receipt):
                if not receipt.path.exists():  # or the files are those of a whole model that was being repaired
                    freed += remove(receipt)
                mark.unlink(missing_ok=True)
    return freed
