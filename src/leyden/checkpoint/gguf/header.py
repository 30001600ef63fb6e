"""The start of a GGUF file: its metadata, and where each tensor lies."""

import math
import mmap
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leyden.checkpoint.blocks import BLOCKS
from leyden.checkpoint.config import Config
from leyden.errors import CheckpointError

_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "GGUF_NVFP4", 41: "Q1_0", 42: "Q2_0",
    43: "F8_E4M3",
}  # fmt: skip
# The values and the bytes in a block of each type that Leyden reads.
READABLE = {"F32": (1, 4), "F16": (1, 2), "BF16": (1, 2), "F8_E4M3": (1, 1)}
READABLE |= {name: (block.values, block.bytes) for name, block in BLOCKS.items()}

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
# Far above any real file's, so that a damaged count fails quickly.
_MOST_ITEMS = 1 << 22
_MOST_TEXT_BYTES = 1 << 24


class CutShortError(CheckpointError):
    """The header goes on beyond the bytes that were given."""


class Strings:
    """An array of strings, decoded only when asked: a vocabulary has hundreds of thousands."""

    def __init__(self, buffer: bytes | mmap.mmap, bounds: "array[int]") -> None:
        self._buffer = buffer
        self._bounds = bounds  # where each starts, with the 8 bytes of its length, and where the last ends

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        return self._buffer[self._bounds[index] + 8 : self._bounds[index + 1]].decode(errors="replace")

    def __iter__(self) -> Iterator[str]:
        buffer = self._buffer
        return iter([buffer[start + 8 : end].decode(errors="replace") for start, end in pairwise(self._bounds)])

    def __str__(self) -> str:
        return f"{len(self):,} strings"


class Extent(NamedTuple):
    type: str
    shape: tuple[int, ...]  # outermost first, as in NumPy; the file has it the other way round
    start: int
    bytes: int


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: Config
    tensors: dict[str, Extent]
    buffer: bytes | mmap.mmap


class _TensorInfo(NamedTuple):
    """What the header says of a tensor."""

    offset: int  # from the start of the data
    name: str
    type: str
    shape: tuple[int, ...]


class _Cursor:
    def __init__(self, buffer: bytes | mmap.mmap, path: Path) -> None:
        self.buffer = buffer
        self.path = path
        self.at = 0

    def damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {reason}.")

    def _cut_short(self) -> CutShortError:
        return CutShortError(f"{self.path} is cut short or damaged inside its header; download it again.")

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self.buffer):
            raise self._cut_short()
        return self.buffer[self.at - size : self.at]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, most: int = _MOST_ITEMS, size: int = 8) -> int:
        if (count := self.integer(size)) > most:
            raise self.damaged(f"its header has a count of {count:,} at byte {self.at - size:,}")
        return count

    def text(self) -> str:
        return self.take(self.count(_MOST_TEXT_BYTES)).decode(errors="replace")

    def name(self) -> str:
        name = self.text()
        if not name or len(name) > 256 or not name.isprintable():
            raise self.damaged(f"its header has a malformed name before byte {self.at:,}")
        return name

    def strings(self, count: int) -> Strings:
        # Locals, since this loop runs hundreds of thousands of times.
        buffer = self.buffer
        at = self.at
        length_at = struct.Struct("<Q").unpack_from
        bounds = array("q", [at])
        try:
            for _ in range(count):
                at += 8 + length_at(buffer, at)[0]
                bounds.append(at)
        except (struct.error, OverflowError):
            raise self._cut_short() from None
        if at > len(buffer):
            raise self._cut_short()
        self.at = at
        return Strings(buffer, bounds)

    def value(self, key: str) -> Any:
        kind = self.integer(4)
        count = None  # unless it is an array
        if kind == _ARRAY:
            kind = self.integer(4)
            count = self.count()
        if kind == _STRING:
            return self.text() if count is None else self.strings(count)
        if kind not in _NUMBERS:
            raise self.damaged(f"{key} has a value of the unknown kind {kind}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        numbers = np.frombuffer(self.take(dtype.itemsize * (1 if count is None else count)), dtype)
        if count is not None:
            return numbers.tolist()
        return float(str(numbers[0])) if dtype.kind == "f" else numbers[0].item()  # 0.95, and not 0.949999988

    def tensor_info(self) -> _TensorInfo:
        name = self.name()
        dimensions = self.count(4, size=4)
        innermost_first = [self.integer(8) for _ in range(dimensions)]
        shape = tuple(reversed(innermost_first))
        number = self.integer(4)
        kind = _TYPES.get(number, f"number {number}")
        block_values = READABLE[kind][0] if kind in READABLE else 1
        if not shape or not all(shape) or shape[-1] % block_values:
            raise self.damaged(f"tensor {name} cannot be {kind} {list(shape)}")
        return _TensorInfo(self.integer(8), name, kind, shape)


def parse(buffer: bytes | mmap.mmap, file_bytes: int, path: Path) -> Header:
    """`buffer` need hold only the start of the file."""
    cursor = _Cursor(buffer, path)
    if cursor.take(4) != b"GGUF":
        raise CheckpointError(f"{path} is not a GGUF file.")
    if (version := cursor.integer(4)) not in (2, 3):
        kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
        raise CheckpointError(f"{path} is a {kind} GGUF file, which Leyden does not read.")
    tensor_count = cursor.count()
    key_count = cursor.count()
    values = {}
    for _ in range(key_count):
        key = cursor.name()
        values[key] = cursor.value(key)
    metadata = Config(values, path)
    infos = sorted(cursor.tensor_info() for _ in range(tensor_count))

    padding = -cursor.at % metadata.size("general.alignment", 32)
    data_start = cursor.at + padding
    tensors: dict[str, Extent] = {}
    for info, following in zip_longest(infos, infos[1:]):
        start = data_start + info.offset
        limit = data_start + following.offset if following else file_bytes
        size = _tensor_bytes(info, room=limit - start)
        if start + size > limit:
            if following:
                raise cursor.damaged(f"tensors {info.name} and {following.name} overlap")
            needed = start + size
            raise CheckpointError(f"{path} is cut short at {file_bytes:,} of {needed:,} bytes; download it again.")
        if info.name in tensors:
            raise cursor.damaged(f"it lists tensor {info.name} twice")
        tensors[info.name] = Extent(info.type, info.shape, start, size)
    return Header(path, metadata, tensors, buffer)


def _tensor_bytes(info: _TensorInfo, room: int) -> int:
    """One of a type that Leyden does not read is taken to fill its room."""
    if info.type not in READABLE:
        return max(1, room)
    block_values, block_bytes = READABLE[info.type]
    return math.prod(info.shape) // block_values * block_bytes
