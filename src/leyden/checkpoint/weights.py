"""A checkpoint's tensors by name. Each is checked against the shape that the model expects."""

import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from leyden.checkpoint.files import opened, read_text
from leyden.checkpoint.formats import NVFP4_BLOCK, Floats, Weight, widen
from leyden.checkpoint.safetensors import StoredTensor, map_file, weight_files
from leyden.errors import CheckpointError

_PLAIN = ("BF16", "F32")
_SAMPLES = 32
_TOUCHED_BYTES = 8 << 20


class Weights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = weight_files(folder)
        self._tensors: dict[str, StoredTensor] = {}
        self._used: dict[str, StoredTensor] = {}
        for file in self.files:
            for name, tensor in map_file(file).items():
                if (other := self._tensors.setdefault(name, tensor)) is not tensor:
                    raise CheckpointError(f"Tensor {name} is in both {other.file} and {file}.")
        self.mapped_bytes = sum(tensor.data.size for tensor in self._tensors.values())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def used_bytes(self) -> int:
        return sum(tensor.data.size for tensor in self._used.values())

    def fingerprint(self) -> str:
        """Changes with the config, or a file's size, time or sampled content. A full hash would take minutes."""
        digest = hashlib.sha256(read_text(self.folder / "config.json").encode())
        for path in self.files:
            with opened(path) as file:
                status = os.fstat(file.fileno())
                digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
                for sample in range(_SAMPLES):
                    digest.update(os.pread(file.fileno(), 4096, status.st_size * sample // _SAMPLES))
        return digest.hexdigest()

    def touch(self) -> Iterator[bool]:
        """Maps in the tensors that are used, a few MiB at a time, so that no later step waits for a page."""
        for tensor in list(self._used.values()):
            for start in range(0, tensor.data.size, _TOUCHED_BYTES):
                tensor.data[start : start + _TOUCHED_BYTES : 4096 * 4].max()
                yield True

    def floats(self, name: str, *shape: int) -> Floats:
        """A small unquantised tensor, copied to float32."""
        tensor = self._find(name, _PLAIN)
        return widen(_shaped(tensor, *shape).data, tensor.dtype).reshape(shape)

    def matrix(self, module: str, rows: int, columns: int) -> Weight:
        """`module.weight` with its scales. The format comes from the tensors, never from the config."""
        tensor = self._find(f"{module}.weight", (*_PLAIN, "F8_E4M3", "U8"))
        if f"{module}.pre_quant_scale" in self:
            raise CheckpointError(f"Tensor {module}.pre_quant_scale rescales inputs, which Leyden does not support.")
        if tensor.dtype == "U8":
            if columns % NVFP4_BLOCK:
                raise CheckpointError(f"Tensor {tensor.name} is NVFP4, but {columns} inputs are not whole blocks.")
            data = _shaped(tensor, rows, columns // 2).data.reshape(rows, -1)
            scales = _shaped(self._find(f"{module}.weight_scale", ("F8_E4M3",)), rows, columns // NVFP4_BLOCK)
            return Weight("NVFP4", data, scales.data.reshape(rows, -1), self._scalar(f"{module}.weight_scale_2"))
        data = _shaped(tensor, rows, columns).data.reshape(rows, -1)
        if tensor.dtype == "F8_E4M3":
            return Weight("FP8", data, scale=self._scalar(f"{module}.weight_scale"))
        return Weight("BF16" if tensor.dtype == "BF16" else "F32", data)

    def _scalar(self, name: str) -> float:
        tensor = self._find(name, _PLAIN)
        if math.prod(tensor.shape) != 1:
            raise CheckpointError(f"Tensor {name} in {tensor.file} is {list(tensor.shape)}, not a single scale.")
        value = float(widen(tensor.data, tensor.dtype)[0])
        if not math.isfinite(value):
            raise CheckpointError(f"Tensor {name} in {tensor.file} is damaged: the scale is {value}.")
        return value

    def _find(self, name: str, dtypes: tuple[str, ...]) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            packed = f"{name}_packed" in self
            hint = "; it is in the compressed-tensors format, which Leyden does not read" if packed else ""
            raise CheckpointError(f"Tensor {name} is missing from {self.folder}{hint}.")
        if tensor.dtype not in dtypes:
            raise CheckpointError(f"Tensor {name} in {tensor.file} is {tensor.dtype}, not one of {', '.join(dtypes)}.")
        return self._used.setdefault(name, tensor)


def _shaped(tensor: StoredTensor, *shape: int) -> StoredTensor:
    if tensor.shape != shape:
        raise CheckpointError(
            f"Tensor {tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, "
            f"but config.json implies {list(shape)}."
        )
    return tensor
