"""Finds the documents under some paths, and reads each in its own format."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from leyden.errors import LeydenError
from leyden.extract.documents.document import Document, ReadingOptions, UnreadableError
from leyden.extract.documents.formats import read_bytes

MOST_FILE_MIB = 256
DATABASE_NAME = "extraction.sqlite"  # it marks a folder of results, which is never read as documents
_NO_DOCUMENTS = re.compile(r"\..*|~\$.*|Thumbs\.db|desktop\.ini")  # hidden files, Office's locks, and Windows' own


def _walk(root: Path) -> list[Path]:
    """A folder that cannot be listed, or is a link, is among the files, so that it is reported."""
    found: list[Path] = []
    for parent, folders, files in os.walk(root, onerror=lambda error: found.append(Path(str(error.filename)))):
        folders[:] = [name for name in folders if not _is_passed_over(Path(parent, name))]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found.extend(Path(parent, name) for name in files + links if not _NO_DOCUMENTS.fullmatch(name))
    return found


def _is_passed_over(folder: Path) -> bool:
    holds_results = os.path.exists(folder / DATABASE_NAME)  # noqa: PTH110  (Path.exists raises in a forbidden folder)
    return folder.name.startswith(".") or holds_results


def find_documents(paths: Sequence[Path]) -> Iterator[Path]:
    """Each file once, in a fixed order. In a folder, hidden files and earlier results are passed over."""
    if missing := [path for path in paths if not path.exists()]:
        raise LeydenError(f"{missing[0]} does not exist.")
    seen: set[Path] = set()
    for path in paths:
        for file in sorted(_walk(path)) if path.is_dir() else [path]:
            if (real := Path(os.path.realpath(file))) not in seen:
                seen.add(real)
                yield file


def read_document(path: Path, options: ReadingOptions) -> Document:
    try:
        if not path.is_file():
            path.stat()  # a broken link raises here, with a better reason
            raise UnreadableError("it is a special file, a link to a folder, or a folder that cannot be listed")
        if path.stat().st_size > MOST_FILE_MIB << 20:
            raise UnreadableError(f"it is larger than the limit of {MOST_FILE_MIB} MiB")
        data = path.read_bytes()
    except OSError as error:
        raise UnreadableError(str(error.strerror).lower()) from None
    return read_bytes(path.name, data, options)
