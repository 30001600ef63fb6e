"""Brings a manifest's files into the hub's cache, and verifies them.

The hub's client lays the cache out, and downloads too. Only a large file that is new is received here: the client
would start it afresh after an interruption, and would give it its name before its hash is known to be right.
"""

import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from leyden.errors import CheckpointError
from leyden.hub.manifest import Entry, Manifest, OutOfReachError, read_from, speaking_to_the_hub
from leyden.hub.receipts import Advance, Receipt, no_progress, receipt_of, sha256_if_right, stamp
from leyden.hub.removal import delete_files, writing

SPARE_BYTES = 256 << 20
TRIES = 5  # in a row without a new byte
FIRST_PAUSE_SECONDS = 0.5  # it doubles with each of those
_AT_ONCE = 4


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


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
        self._wrong: set[Path] = set()  # files that the client has named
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
        with writing(self.receipt.root):  # or it would be taken for the hub's fault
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
        if known := self._verified_earlier(entry):
            self._advance(entry.bytes)
            return known
        link = self.receipt.folder / entry.path
        sha256 = sha256_if_right(link, entry, self._advance)
        if not sha256 and not link.exists() and entry.is_large and not self._is_cached(entry):
            sha256 = self._fetch_resumably(entry)
        for _ in range(2):
            if not sha256:
                self._let_the_client_fetch(entry, anew=link.exists())
                sha256 = sha256_if_right(link, entry, self._advance)
        if not sha256:
            self._wrong.add(link)
            raise self._wrong_hash(entry)
        return replace(entry, sha256=sha256)

    def _wrong_hash(self, entry: Entry) -> CheckpointError:
        return CheckpointError(f"{entry.path} of {self.receipt.manifest.source} arrived twice with the wrong hash.")

    def _is_cached(self, entry: Entry) -> bool:
        """It may belong to another revision, or to another model."""
        from huggingface_hub import hf_hub_download

        manifest = self.receipt.manifest
        with speaking_to_the_hub(manifest.source):
            found = hf_hub_download(manifest.source.repository, entry.path, revision=manifest.commit, dry_run=True)
        return found.is_cached

    def _let_the_client_fetch(self, entry: Entry, anew: bool = False) -> None:
        from huggingface_hub import hf_hub_download
        from tqdm import tqdm

        manifest = self.receipt.manifest
        bar: Any = None if anew and entry.is_large else partial(tqdm, disable=True)
        with speaking_to_the_hub(manifest.source):
            repository = manifest.source.repository
            hf_hub_download(repository, entry.path, revision=manifest.commit, force_download=anew, tqdm_class=bar)

    def _fetch_resumably(self, entry: Entry) -> str | None:
        """Its SHA-256, unless what the client has linked is not what was received here."""
        from filelock import FileLock

        blob = self._blob(entry)
        lock = self.receipt.root.parent / ".locks" / self.receipt.root.name / f"{entry.blob}.lock"
        for folder in (blob.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):  # the one that the client takes
            sha256 = None if blob.exists() else self._download_blob(entry)
        self._let_the_client_fetch(entry)
        return sha256 if (self.receipt.folder / entry.path).samefile(blob) else None

    def _download_blob(self, entry: Entry) -> str:
        """Gives its SHA-256."""
        part = self._partial(entry)
        for _ in range(2):  # the part that was kept may be what is wrong
            self._advance(_size(part))
            self._receive(entry)
            if sha256 := sha256_if_right(part, entry, no_progress):
                part.replace(self._blob(entry))
                return sha256
            part.unlink()
            self._advance(-entry.bytes)
        raise self._wrong_hash(entry)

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
            if self._wrong:
                delete_files(self.receipt.root, self._wrong)
        return [future.result() for future in futures]

    def run(self) -> Receipt:
        manifest = self.receipt.manifest
        root = self.receipt.root
        unfinished = self.receipt.path.with_suffix(".unfinished")  # tells a later command what was being fetched
        with writing(root):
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
