"""A checkpoint's config, and its tensors by name. Each is checked against the shape that the model expects."""

import hashlib
import math
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from leyden.checkpoint.config import Config
from leyden.checkpoint.files import opened, parse_object, read_text
from leyden.checkpoint.formats import FP8_BLOCK, NVFP4_BLOCK, PLAIN, Floats, Format, Weight, widen
from leyden.checkpoint.gguf.discovery import gguf_file
from leyden.checkpoint.gguf.model import SCALE, Gguf
from leyden.checkpoint.safetensors import StoredTensor, map_file, matrices_in, weight_files
from leyden.checkpoint.watch import FileWatch
from leyden.errors import CheckpointError

_SAMPLES = 32  # pages of each file that its fingerprint reads
_TOUCHED_BYTES = 8 << 20
_EXPERT = re.compile(r"(.+\.experts)\.([0-9]+)\.(gate|up|down)_proj")
# What a tensor after a module's name gives away.
_UNSUPPORTED = {
    "qweight": "GPTQ or AWQ",
    "pre_quant_scale": "rescaled inputs (AWQ or SmoothQuant)",
    "weight_g_idx": "reordered groups",
    "weight.absmax": "bitsandbytes",
    "scales": "MLX",
}


def read_config(path: Path) -> Config:
    """Of a folder or a GGUF, without its weights. A GGUF whose tensors Leyden cannot read is refused here."""
    file = gguf_file(path)
    return Gguf.read(file).config() if file else Config.read(path / "config.json")


class WeightSource(Protocol):
    """What a model is built from: a checkpoint's `Weights`, or stand-ins that have only shapes."""

    def __contains__(self, name: str) -> bool: ...

    def floats(self, name: str, *shape: int) -> Floats: ...

    def matrix(self, module: str, rows: int, columns: int) -> Weight: ...

    def experts(self, module: str, projection: str, count: int, rows: int, columns: int) -> Sequence[Weight]: ...


class _StackedExpert(NamedTuple):
    """Where an expert's matrix lies in a tensor of [experts, rows, columns]."""

    stack: str
    expert: int
    half: int | None  # of its rows, if the stack holds the gate and the up projection together


def _map_safetensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, tensor in map_file(file).items():
            if name in tensors:
                raise CheckpointError(f"Tensor {name} is in both {tensors[name].file} and {file}.")
            tensors[name] = tensor
    return tensors


class Weights:
    def __init__(self, path: Path) -> None:
        self._gguf = gguf_file(path)
        self.path = self._gguf or path
        if self._gguf:
            model = Gguf.read(self._gguf)  # its headers are not needed once the tensors and config are out
            self.files = [part.path for part in model.parts]
            self._tensors = model.tensors()
            self._gguf_config = model.config()
        else:
            self.files = weight_files(path)
            self._tensors = _map_safetensors(self.files)
        self.watch = FileWatch(self.files)  # from before any tensor is read
        self._used: dict[str, StoredTensor] = {}
        self.mapped_bytes = sum(tensor.data.size for tensor in self._tensors.values())

    @cached_property
    def _config_text(self) -> str:
        """Read once, so that the fingerprint is of the very settings that the model was built from."""
        return "" if self._gguf else read_text(self.path / "config.json")

    def config(self) -> Config:
        if self._gguf:
            return self._gguf_config
        path = self.path / "config.json"
        return Config(parse_object(self._config_text, str(path)), path)

    def __contains__(self, name: str) -> bool:
        """A matrix counts as `module.weight`, however it is stored."""
        if name in self._tensors or f"{name}_packed" in self._tensors:
            return True
        return name.endswith(".weight") and self._find_in_stack(name.removesuffix(".weight")) is not None

    def __len__(self) -> int:
        return sum(matrices_in(name, tensor.shape) for name, tensor in self._tensors.items())

    @property
    def mappings(self) -> dict[Path, NDArray[np.uint8]]:
        """Each file's bytes, as the tensors see them."""
        mapped = {tensor.file: tensor.mapping for tensor in self._tensors.values() if tensor.mapping is not None}
        return {path: np.frombuffer(mapping, np.uint8) for path, mapping in mapped.items()}

    @property
    def used_bytes(self) -> int:
        return sum(tensor.data.size for tensor in self._used.values())

    def fingerprint(self) -> str:
        """Changes with the config, or a file's size, time or sampled content. A full hash would take minutes."""
        digest = hashlib.sha256(self._config_text.encode())
        for path in self.files:
            with opened(path) as file:
                status = os.fstat(file.fileno())
                digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
                for sample in range(_SAMPLES):
                    digest.update(os.pread(file.fileno(), 4096, status.st_size * sample // _SAMPLES))
        return digest.hexdigest()

    def prefer_huge_pages(self) -> None:
        """For what is not yet in the page cache. They stream about a tenth faster, but each fault reads megabytes."""
        for mapping in {tensor.mapping for tensor in self._tensors.values() if isinstance(tensor.mapping, mmap.mmap)}:
            with suppress(AttributeError, OSError):  # not every system has them
                mapping.madvise(mmap.MADV_HUGEPAGE)

    def touch(self) -> Iterator[bool]:
        """Maps in the tensors that are used, a few MiB at a time, so that no later step waits for a page.

        It reads every small page, even of a huge one: a virtual machine's host may map them one by one.
        """
        for tensor in list(self._used.values()):
            for start in range(0, tensor.data.size, _TOUCHED_BYTES):
                tensor.data[start : start + _TOUCHED_BYTES : mmap.PAGESIZE].max()
                yield True

    def floats(self, name: str, *shape: int) -> Floats:
        """A small unquantised tensor, copied to float32."""
        tensor = self._shaped(self._find(name, PLAIN), *shape)
        return widen(tensor.data, tensor.dtype).reshape(shape)

    def matrix(self, module: str, rows: int, columns: int) -> Weight:
        """`module.weight` with its scales. The format comes from the tensors, never from the config."""
        name = f"{module}.weight"
        if name not in self._tensors and (place := self._find_in_stack(module)):
            return self._stacked_matrix(place, rows, columns)
        if self._gguf:
            tensor = self._shaped(self._find(name), rows, columns)
            return Weight(_format(tensor), tensor.data.reshape(rows, -1), scale=self._multiplier(name))
        for sign, scheme in _UNSUPPORTED.items():
            if f"{module}.{sign}" in self._tensors:
                raise _unsupported(self._tensors[f"{module}.{sign}"], scheme)
        if f"{name}_packed" in self._tensors:
            return self._nvfp4(module, self._find(f"{name}_packed"), rows, columns)
        tensor = self._find(name, (*PLAIN, "F8_E4M3", "U8"))
        if tensor.dtype == "U8":
            return self._nvfp4(module, tensor, rows, columns)
        data = self._shaped(tensor, rows, columns).data.reshape(rows, -1)
        if tensor.dtype in PLAIN:
            return Weight(_format(tensor), data)
        return self._fp8(name, data)

    def experts(self, module: str, projection: str, count: int, rows: int, columns: int) -> list[Weight]:
        """One projection of each of a layer's experts."""
        return [self.matrix(f"{module}.{expert}.{projection}", rows, columns) for expert in range(count)]

    def _fp8(self, name: str, codes: NDArray[np.uint8]) -> Weight:
        """Despite its name, `weight_scale_inv` multiplies too."""
        rows, columns = codes.shape
        scales = self._find(f"{name}_scale_inv" if f"{name}_scale_inv" in self._tensors else f"{name}_scale", PLAIN)
        blocks = (math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK))
        if math.prod(scales.shape) == 1:
            return Weight("FP8", codes, scale=self._scalar(scales.name))
        if scales.shape in ((rows,), (rows, 1)):
            return Weight("FP8_ROWS", codes, _finite(scales).view(np.uint8).reshape(rows, 4))
        if scales.shape in (blocks, (blocks[0], 1, blocks[1], 1)):  # the second is ModelOpt's
            return Weight("FP8_BLOCKS", codes, _finite(scales).view(np.uint8).reshape(blocks[0], -1))
        raise _unsupported(scales, f"FP8 in blocks other than {FP8_BLOCK} by {FP8_BLOCK}")

    def _nvfp4(self, module: str, codes: StoredTensor, rows: int, columns: int) -> Weight:
        if codes.dtype != "U8":
            raise _unsupported(codes, "packed integers (compressed-tensors' pack-quantized)")
        scales = self._find(f"{module}.weight_scale")
        if scales.dtype in ("U8", "F8_E8M0"):
            raise _unsupported(scales, "MXFP4")
        scales = self._find(scales.name, ("F8_E4M3",))
        if columns % NVFP4_BLOCK:
            raise CheckpointError(f"Tensor {codes.name} is NVFP4, but {columns} inputs are not whole blocks.")
        data = self._shaped(codes, rows, columns // 2).data.reshape(rows, -1)
        blocks = self._shaped(scales, rows, columns // NVFP4_BLOCK).data.reshape(rows, -1)
        if not codes.name.endswith("_packed"):
            return Weight("NVFP4", data, blocks, self._scalar(f"{module}.weight_scale_2"))
        divisor = self._scalar(f"{module}.weight_global_scale")
        if divisor == 0:
            raise CheckpointError(f"Tensor {module}.weight_global_scale in {codes.file} is damaged: the divisor is 0.")
        return Weight("NVFP4", data, blocks, 1 / divisor)

    def _find_in_stack(self, module: str) -> _StackedExpert | None:
        found = _EXPERT.fullmatch(module)
        if not found:
            return None
        experts, number, projection = found.groups()
        expert = int(number)
        halves: dict[str, int | None] = {f"{experts}.{projection}_proj": None}
        if projection != "down":
            halves[f"{experts}.gate_up_proj"] = 0 if projection == "gate" else 1
        for stack, half in halves.items():
            for name in (stack, f"{stack}.weight"):
                shape = self._tensors[name].shape if name in self._tensors else ()
                if shape and expert < shape[0]:
                    return _StackedExpert(name, expert, half)
        return None

    def _stacked_matrix(self, place: _StackedExpert, rows: int, columns: int) -> Weight:
        stack = self._find(place.stack, None if self._gguf else PLAIN)
        count = stack.shape[0]
        halves = 1 if place.half is None else 2
        data = self._shaped(stack, count, halves * rows, columns).data.reshape(count, halves, rows, -1)
        scale = self._multiplier(place.stack, place.expert, count)
        return Weight(_format(stack), data[place.expert, place.half or 0], scale=scale)

    def _multiplier(self, name: str, expert: int = 0, count: int = 1) -> float:
        """A GGUF may have one for a matrix of any type, since it outlasts a change of type."""
        if name + SCALE not in self._tensors:
            return 1.0
        tensor = self._find(name + SCALE, PLAIN)
        scales = _finite(tensor if math.prod(tensor.shape) == 1 else self._shaped(tensor, count))
        return float(scales[expert % len(scales)])

    def _scalar(self, name: str) -> float:
        tensor = self._find(name, PLAIN)
        if math.prod(tensor.shape) != 1:
            raise CheckpointError(f"Tensor {name} in {tensor.file} is {list(tensor.shape)}, not a single scale.")
        value = float(widen(tensor.data, tensor.dtype)[0])
        if not math.isfinite(value):
            raise CheckpointError(f"Tensor {name} in {tensor.file} is damaged: the scale is {value}.")
        return value

    def _find(self, name: str, dtypes: tuple[str, ...] | None = None) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise CheckpointError(f"Tensor {name} is missing from {self.path}.")
        if dtypes and tensor.dtype not in dtypes:
            raise CheckpointError(
                f"Tensor {tensor.name} in {tensor.file} is {tensor.dtype}, not one of {', '.join(dtypes)}."
            )
        return self._used.setdefault(name, tensor)

    def _shaped(self, tensor: StoredTensor, *shape: int) -> StoredTensor:
        if tensor.shape != shape:
            raise CheckpointError(
                f"Tensor {tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, "
                f"but {'the metadata' if self._gguf else 'config.json'} implies {list(shape)}."
            )
        return tensor


def _format(tensor: StoredTensor) -> Format:
    return "FP8" if tensor.dtype == "F8_E4M3" else cast(Format, tensor.dtype)


def _finite(tensor: StoredTensor) -> Floats:
    scales = widen(tensor.data, tensor.dtype)
    if not np.isfinite(scales).all():
        raise CheckpointError(f"Tensor {tensor.name} in {tensor.file} is damaged: a scale is not finite.")
    return scales


def _unsupported(tensor: StoredTensor, scheme: str) -> CheckpointError:
    return CheckpointError(
        f"Tensor {tensor.name} in {tensor.file} is quantised with {scheme}, which Leyden does not read."
    )
