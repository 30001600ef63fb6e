"""Weight matrices as publishers store them, and their plain decoding to float32."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Format: TypeAlias = Literal["F32", "BF16", "FP8", "NVFP4"]
Floats: TypeAlias = NDArray[np.float32]
NVFP4_BLOCK = 16


def _e4m3_values() -> Floats:
    codes = np.arange(128)
    exponent, mantissa = codes >> 3, codes & 7
    sizes = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E4M3 = _e4m3_values()  # the two NaN codes, which no exporter writes, read as +-480 here and in the kernels
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)  # by byte: low nibble first


def widen(data: NDArray[np.uint8], dtype: str) -> Floats:
    """A float32 copy of BF16 or F32 bytes."""
    if dtype == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float32).copy()


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix of [outputs, inputs]. Its arrays are views of the mapped file."""

    format: Format
    data: NDArray[np.uint8]  # [outputs, bytes in a row]
    block_scales: NDArray[np.uint8] | None = None  # NVFP4: E4M3 [outputs, inputs / 16]
    scale: float = 1.0

    def rows(self, rows: slice | NDArray[np.intp]) -> "Weight":
        scales = None if self.block_scales is None else self.block_scales[rows]
        return Weight(self.format, self.data[rows], scales, self.scale)

    def decode(self, rows: slice | NDArray[np.intp] = slice(None)) -> Floats:
        data = self.data[rows]
        if self.block_scales is not None:
            blocks = _E2M1_PAIRS.take(data, axis=0).reshape(len(data), -1, NVFP4_BLOCK)
            blocks *= _E4M3[self.block_scales[rows]][..., None] * np.float32(self.scale)
            return blocks.reshape(len(data), -1)
        if self.format == "FP8":
            return (_E4M3 * np.float32(self.scale))[data]
        return widen(data, self.format)
