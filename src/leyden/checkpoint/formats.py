"""Weight matrices as publishers store them, and their plain decoding to float32."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from leyden.checkpoint.blocks import BLOCKS, e4m3_sizes

Format: TypeAlias = Literal[
    "F32", "BF16", "F16", "FP8", "FP8_ROWS", "FP8_BLOCKS", "NVFP4",
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4", "GGUF_NVFP4",
]  # fmt: skip
Floats: TypeAlias = NDArray[np.float32]
NVFP4_BLOCK = 16
FP8_BLOCK = 128  # rows, and columns
PLAIN = ("BF16", "F16", "F32")

# The two NaN codes, which no exporter writes, read as +-480 here and in the kernels.
_E4M3 = np.concatenate([e4m3_sizes(), -e4m3_sizes()])
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)  # by byte: low nibble first


def widen(data: NDArray[np.uint8], dtype: str) -> Floats:
    """A float32 copy of BF16, F16 or F32 bytes."""
    if dtype == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix of [outputs, inputs]. Its data is a view of the mapped file."""

    format: Format
    data: NDArray[np.uint8]  # [outputs, bytes in a row]
    # NVFP4: E4M3 [outputs, inputs / 16]. FP8_ROWS: a float32 a row. FP8_BLOCKS: a float32 for each FP8_BLOCK inputs,
    # of each FP8_BLOCK outputs or of each one.
    block_scales: NDArray[np.uint8] | None = None
    scale: float = 1.0  # multiplies every value, in any format

    def rows(self, rows: slice | NDArray[np.intp]) -> "Weight":
        return Weight(self.format, self.data[rows], self._scales_of(rows), self.scale)

    def _scales_of(self, rows: slice | NDArray[np.intp]) -> NDArray[np.uint8] | None:
        if self.block_scales is None:
            return None
        if len(self.block_scales) < len(self.data):
            rows = np.arange(len(self.data))[rows] // FP8_BLOCK
        return self.block_scales[rows]

    def decode(self, rows: slice | NDArray[np.intp] = slice(None)) -> Floats:
        data, scale = self.data[rows], np.float32(self.scale)
        if (scales := self._scales_of(rows)) is not None:
            if self.format == "FP8_ROWS":
                return _E4M3[data] * (scales.view(np.float32) * scale)
            if self.format == "FP8_BLOCKS":
                by_column: Floats = np.repeat(scales.view(np.float32) * scale, FP8_BLOCK, axis=1)
                return _E4M3[data] * by_column[:, : data.shape[1]]
            blocks = _E2M1_PAIRS.take(data, axis=0).reshape(len(data), -1, NVFP4_BLOCK)
            blocks *= _E4M3[scales][..., None] * scale
            return blocks.reshape(len(data), -1)
        if self.format == "FP8":
            return (_E4M3 * scale)[data]
        if block := BLOCKS.get(self.format):
            columns = data.shape[1] // block.bytes * block.values
            values = block.decode(data.reshape(-1, block.bytes)).reshape(len(data), columns)
        else:
            values = widen(data, self.format)
        return values if self.scale == 1 else values * scale
