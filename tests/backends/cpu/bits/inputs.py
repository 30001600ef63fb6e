"""Inputs that are the same everywhere. They come from a hash, by arithmetic that IEEE 754 defines to the bit.

NumPy's generators may change between its releases, and their distributions call the system's maths library.
"""

import hashlib
import math

import numpy as np

from leyden.checkpoint.formats import Weight

# GGUF's formats: a block's columns and bytes, and where it keeps half-precision factors.
BLOCKS = {
    "Q4_0": (32, 18, [0]),
    "Q5_0": (32, 22, [0]),
    "Q5_1": (32, 24, [0, 2]),
    "Q8_0": (32, 34, [0]),
    "Q4_K": (256, 144, [0, 2]),
    "Q5_K": (256, 176, [0, 2]),
    "Q6_K": (256, 210, [208]),
    "MXFP4": (32, 17, []),
    "GGUF_NVFP4": (64, 36, []),
    "Q4_1": (32, 20, [0, 2]),
    "Q2_K": (256, 84, [80, 82]),
    "Q3_K": (256, 110, [108]),
    "IQ3_XXS": (256, 98, [0]),
    "IQ3_S": (256, 110, [0]),
    "IQ4_NL": (32, 18, [0]),
    "IQ4_XS": (256, 136, [0]),
}


class Inputs:
    def __init__(self, seed):
        self._seed = seed
        self._draws = 0

    def bytes(self, *shape):
        self._draws += 1
        data = hashlib.shake_128(f"{self._seed} {self._draws}".encode()).digest(math.prod(shape))
        return np.frombuffer(data, np.uint8).reshape(shape).copy()

    def uniform(self, *shape):
        """From -1 to 1."""
        integers = self.bytes(*shape, 4).view("<i4").reshape(shape) >> 7
        return integers.astype(np.float32) / np.float32(1 << 24)

    def floats(self, *shape):
        """From -4 to 4 but mostly small, as activations are. Every bit of the mantissa is in use."""
        return self.uniform(*shape) * self.uniform(*shape) * np.float32(4)

    def weight(self, form, rows, columns):
        """With at least that many columns."""
        if form in BLOCKS:
            return self._blocks(form, rows, columns)
        if form == "NVFP4":
            blocks = -(-columns // 16)
            return Weight(form, self.bytes(rows, 8 * blocks), self.bytes(rows, blocks) % 0x7F, 0.0007)
        if form == "FP8":
            return Weight(form, self.bytes(rows, columns), scale=0.0013)
        if form == "FP8_ROWS":
            return Weight(form, self.bytes(rows, columns), (self.floats(rows, 1) / np.float32(512)).view(np.uint8))
        if form == "FP8_BLOCKS":
            scales = self.floats(-(-rows // 128), -(-columns // 128)) / np.float32(512)
            return Weight(form, self.bytes(rows, columns), scales.view(np.uint8))
        values = self.floats(rows, columns) / np.float32(8)
        stored = {
            "F32": values,
            "F16": values.astype(np.float16),
            "BF16": (values.view(np.uint32) >> 16).astype(np.uint16),
        }
        return Weight(form, stored[form].view(np.uint8))

    def _blocks(self, form, rows, columns):
        block_columns, block_bytes, factors = BLOCKS[form]
        count = -(-columns // block_columns)
        blocks = self.bytes(rows, count, block_bytes)
        for at in factors:
            halves = (self.floats(rows, count, 1) / np.float32(2048)).astype(np.float16)  # some are subnormal
            blocks[..., at : at + 2] = halves.view(np.uint8)
        if form == "MXFP4":
            blocks[..., 0] = 116 + blocks[..., 0] % 8  # its exponent
        return Weight(form, blocks.reshape(rows, -1), scale=0.3)
