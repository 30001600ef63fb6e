"""Which files make up a GGUF model: its parts, and perhaps a multi-token predictor beside them."""

import mmap
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath
from typing import TypeVar

from leyden.checkpoint.files import opened
from leyden.checkpoint.gguf.header import Header, parse
from leyden.errors import CheckpointError

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_COMPANION = re.compile(r"(^|/)(mtp|dflash|dspark)|mmproj", re.IGNORECASE)
_MAGIC = b"GGUF"
_P = TypeVar("_P", bound=PurePath)


def is_companion(name: str) -> bool:
    """A drafter or a vision tower, and not a model of its own."""
    return bool(_COMPANION.search(name))


def is_predictor(name: str) -> bool:
    return PurePath(name).match("mtp-*.gguf")


def part_paths(first: Path) -> list[Path]:
    """The files of a split model, as the name of its first announces them. They may not exist."""
    numbered = _PART.search(first.name)
    count = int(numbered[2]) if numbered else 1
    return [_part(first, number) for number in range(1, count + 1)]


def _part(path: Path, number: int) -> Path:
    return path.with_name(_PART.sub(rf"-{number:05}-of-\2.gguf", path.name))


def _is_gguf(file: Path) -> bool:
    """By its content, since Ollama names files by their hashes. By its name too, so that damage is reported as such."""
    if file.suffix.lower() == ".gguf":
        return True
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(len(_MAGIC)) == _MAGIC
    return False


def _is_vision_tower(file: Path) -> bool:
    try:
        return bool(read_header(file).metadata.get("general.architecture") == "clip")
    except CheckpointError:
        return False


def models_in(folder: Path) -> list[Path]:
    """The first part of each GGUF model."""
    files = [file for file in folder.glob("[!.]*") if not is_companion(file.name)]
    # Beside a file of the usual name, one of another is a backup or an unfinished download.
    found = [file for file in files if file.suffix.lower() == ".gguf"] or list(filter(_is_gguf, files))
    firsts = sorted({_part(file, 1) for file in found})
    return [file for file in firsts if not _is_vision_tower(file)] if len(firsts) > 1 else firsts


def gguf_file(path: Path) -> Path | None:
    """The first part of the GGUF that a file or a folder stands for. None if it is a folder of safetensors."""
    if not os.path.isdir(path):  # noqa: PTH112
        return _part(path, 1) if _is_gguf(path) else None
    if any(path.glob("*.safetensors*")):
        return None
    found = models_in(path)
    if len(found) > 1:
        raise CheckpointError(f"{path} holds {len(found)} GGUF models; name one of them, such as {found[0]}.")
    return found[0] if found else None


@lru_cache(maxsize=4)
def _header(path: Path, _stamp: tuple[int, ...]) -> Header:
    with opened(path) as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return parse(mapping, len(mapping), path)


def read_header(path: Path) -> Header:
    """The config, the weights, the tokenizer and the template all need it, so it is kept until the file changes."""
    with opened(path) as file:
        status = os.fstat(file.fileno())
    return _header(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def read_parts(first: Path) -> list[Header]:
    header = read_header(first)
    if header.metadata.get("split.count", 0) == 0 and header.tensors:  # never split, or joined again
        return [header]
    parts = [read_header(path) for path in part_paths(first)]
    for number, part in enumerate(parts):
        place = (part.metadata.get("split.no", 0), part.metadata.get("split.count", 0) or 1)
        if place != (number, len(parts)):
            raise CheckpointError(
                f"{part.path} is a part of a split GGUF, but not the one that its name says; "
                "the parts' names must end as in -00001-of-00003.gguf."
            )
    return parts


def predictor_folders(first: _P) -> list[_P]:
    """The model's own. Publishers put a split model in a folder named for its quantisation, with the MTP above it."""
    folder = first.parent
    return [folder, folder.parent] if folder.name and folder.name.lower() in first.name.lower() else [folder]


def nearest_first(predictors: list[_P], first: PurePath) -> list[_P]:
    """The one whose name shares the most with the model's is of the same model and, if there is one, the same type."""

    def distance(path: _P) -> tuple[int, bool, str]:
        name = path.name.lower().removeprefix("mtp-")
        shared = len(os.path.commonprefix([name, first.name.lower()]))  # noqa: RUF071
        unquantised = "f16" in name or "f32" in name
        return -shared, unquantised, path.name

    return sorted(predictors, key=distance)
