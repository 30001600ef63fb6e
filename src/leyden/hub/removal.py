"""Deleting from the hub's cache. Its client does that, since a file may be shared among revisions and among models."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from leyden.errors import CheckpointError
from leyden.hub.receipts import Receipt, read_receipt, receipts

if TYPE_CHECKING:
    from huggingface_hub import DeleteCacheStrategy, HFCacheInfo


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Make room, and the same command resumes" if error.errno == errno.ENOSPC else "HF_HOME moves the cache"
        raise CheckpointError(f"{folder} cannot be written: {error.strerror}. {advice}.") from None


def _scan(root: Path) -> "HFCacheInfo":
    """Of one repository alone: a copy of it has the same commits, by which the client deletes."""
    from huggingface_hub import scan_cache_dir

    # The client passes over a repository that has one of these faults.
    (root / "snapshots").mkdir(exist_ok=True)
    for link in root.glob("snapshots/**/*"):
        if not link.exists():
            link.unlink()
    for reference in root.glob("refs/**/*"):
        if reference.is_file() and not (root / "snapshots" / reference.read_text()).exists():
            reference.unlink()

    cache = scan_cache_dir(root.parent)
    own = frozenset(repository for repository in cache.repos if repository.repo_path.name == root.name)
    if not own:
        reasons = "; ".join(str(warning) for warning in cache.warnings if root.name in str(warning))
        raise CheckpointError(f"{root} is damaged, and must be deleted by hand: {reasons}")
    return replace(cache, repos=own)


def _execute(strategy: "DeleteCacheStrategy") -> int:
    strategy.execute()
    return strategy.expected_freed_size


def delete_files(root: Path, links: set[Path]) -> int:
    """Gives the bytes that this frees."""
    cache = _scan(root)
    wanted = {link.parent.resolve() / link.name for link in links}
    files = (file for repository in cache.repos for revision in repository.revisions for file in revision.files)
    return _execute(cache.delete_files(*(file for file in files if file.file_path in wanted)))


def _delete_parts(receipt: Receipt) -> int:
    freed = 0
    for entry in receipt.manifest.entries:
        for part in receipt.root.glob(f"blobs/{entry.blob}*.incomplete"):
            freed += part.stat().st_size
            part.unlink()
    return freed


def remove(receipt: Receipt) -> int:
    """A model's files, but none that another shares. Gives the bytes that this frees."""
    root = receipt.root
    with writing(root):
        others = [other for other in receipts(root) if other.path != receipt.path]
        of_others = {other.folder / entry.path for other in others for entry in other.manifest.entries}
        freed = delete_files(root, {receipt.folder / entry.path for entry in receipt.manifest.entries} - of_others)
        freed += _delete_parts(receipt)
        receipt.path.unlink(missing_ok=True)

        # With its last revision the whole repository goes, and so would what another download has received.
        if set(root.glob("leyden/*.unfinished")) - {receipt.path.with_suffix(".unfinished")}:
            return freed
        cache = _scan(root)
        held = {revision.commit_hash: revision.files for own in cache.repos for revision in own.revisions}
        if not held:
            shutil.rmtree(root)
        elif held.get(receipt.manifest.commit) == frozenset():
            freed += _execute(cache.delete_revisions(receipt.manifest.commit))
        return freed


def remove_unfinished(root: Path, meant: Callable[[Receipt], bool]) -> int:
    """What interrupted downloads have left. Gives the bytes that this frees."""
    freed = 0
    with writing(root):
        for mark in list(root.glob("leyden/*.unfinished")):
            if (receipt := read_receipt(mark)) and meant(receipt):
                if not receipt.path.exists():  # or the files are those of a whole model that was being repaired
                    freed += remove(receipt)
                mark.unlink(missing_ok=True)
    return freed
