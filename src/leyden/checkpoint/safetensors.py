"""Memory-mapped safetensors files. Nothing is read from a tensor until it is used."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leyden.checkpoint.files import opened, parse_object, read_json
from leyden.errors import CheckpointError

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ITEM_BYTES = {
    "BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "U16": 2, "I16": 2, "F16": 2, "BF16": 2,
    "U32": 4, "I32": 4, "F32": 4, "U64": 8, "I64": 8, "F64": 8,
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]  # flat, and at any alignment
    mapping: bytes | mmap.mmap | None = None  # of the whole file, if `data` lies in it


def matrices_in(name: str, shape: Sequence[int]) -> int:
    """A stack of experts takes as many objects to load as their separate tensors would."""
    return shape[0] * (1 + ("gate_up" in name)) if len(shape) == 3 and ".experts." in name else 1


def _whole_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(type(n) is int and n >= 0 for n in value)


def _extent(path: Path, name: str, entry: Any) -> tuple[int, int]:
    """Where a header entry says that its tensor lies, once that agrees with its type and shape."""
    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets", [])
    if not (isinstance(dtype, str) and _whole_numbers(shape) and _whole_numbers(offsets) and len(offsets) == 2):
        raise CheckpointError(f"{path} is damaged: the header entry of tensor {name} is malformed.")
    if dtype not in _ITEM_BYTES:
        raise CheckpointError(f"Tensor {name} in {path} has the type {dtype}, which Leyden does not read.")
    begin, end = offsets
    if end - begin != math.prod(fields["shape"]) * _ITEM_BYTES[dtype]:
        raise CheckpointError(f"{path} is damaged: tensor {name} is {dtype} {shape} but has {end - begin:,} bytes.")
    return begin, end


def header_of(path: Path) -> tuple[dict[str, Any], int]:
    """And where the data starts."""
    with opened(path) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > MAX_HEADER_BYTES or (text := file.read(max(1, header_bytes)))[:1] != b"{":
            raise CheckpointError(f"{path} is not a safetensors file.")
    if len(text) < header_bytes:
        raise CheckpointError(f"{path} is cut short inside its header; download it again.")
    return parse_object(text, f"The header of {path}"), 8 + header_bytes


def map_file(path: Path) -> dict[str, StoredTensor]:
    header, start = header_of(path)
    with opened(path) as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    header.pop("__metadata__", None)

    extents = sorted((*_extent(path, name, entry), name) for name, entry in header.items())
    for (_, end, first), (begin, _, second) in pairwise(extents):
        if begin < end:
            raise CheckpointError(f"{path} is damaged: tensors {first} and {second} overlap.")
    if extents and (needed := start + extents[-1][1]) > len(mapping):
        raise CheckpointError(f"{path} is cut short at {len(mapping):,} of {needed:,} bytes; download it again.")
    data = np.frombuffer(mapping, np.uint8, offset=start)
    return {
        name: StoredTensor(name, path, header[name]["dtype"], tuple(header[name]["shape"]), data[begin:end], mapping)
        for begin, end, name in extents
    }


def weight_files(folder: Path) -> list[Path]:
    """The shards that the index names, or the one file of a checkpoint without an index."""
    index = folder / INDEX
    if not index.exists():
        if (folder / SINGLE).exists():
            return [folder / SINGLE]
        if any(folder.glob("model-*.safetensors")):
            raise CheckpointError(f"{index} is missing.")
        other = next((path for suffix in ("bin", "pth") for path in folder.glob(f"*.{suffix}")), None)
        hint = f"; Leyden reads safetensors and GGUF, not {other.name}" if other else ""
        raise CheckpointError(f"{folder / SINGLE} is missing{hint}.")
    where = read_json(index).get("weight_map")
    if not isinstance(where, dict) or not where or not all(isinstance(name, str) for name in where.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files.")
    names = sorted(set(where.values()))
    for name in names:
        if Path(name).name != name or "\0" in name:
            raise CheckpointError(f"{index} names {name!r}, which is not a file in the same folder.")
    return [folder / name for name in names]
