"""Random weights in each format that the GPU runs, with outputs about as large as their inputs."""

import numpy as np

from leyden.checkpoint.blocks import BLOCKS
from leyden.checkpoint.formats import NVFP4_BLOCK, Floats, Format, Weight

FORMATS: tuple[Format, ...] = ("NVFP4", "FP8", "FP8_ROWS", "BF16", "F16", "F32", "Q8_0", "Q4_0")
_E4M3_NAN = 0x7F


def normal(rng: np.random.Generator, *shape: int) -> Floats:
    return rng.standard_normal(shape, np.float32)


def exact_in_16_bits(values: Floats) -> Floats:
    """Cut to a bfloat16's precision, so that a product's inputs need no rounding."""
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def block_columns(format: str) -> int:
    if format in BLOCKS:
        return BLOCKS[format].values
    return NVFP4_BLOCK if format == "NVFP4" else 1


def unscaled_weight(rng: np.random.Generator, format: Format, rows: int, columns: int) -> Weight:
    """Every code occurs, subnormal ones included."""
    if format == "NVFP4":
        block_scales = rng.integers(0, _E4M3_NAN, (rows, columns // NVFP4_BLOCK), np.uint8)
        return Weight(format, rng.integers(0, 256, (rows, columns // 2), np.uint8), block_scales)
    if format in ("FP8", "FP8_ROWS"):
        signs = rng.integers(0, 2, (rows, columns), np.uint8) << 7
        codes = (rng.integers(0, _E4M3_NAN, (rows, columns), np.uint8) | signs).astype(np.uint8)
        row_scales = rng.uniform(0.5, 1.5, (rows, 1)).astype(np.float32).view(np.uint8)
        return Weight(format, codes, row_scales if format == "FP8_ROWS" else None)
    if block := BLOCKS.get(format):
        blocks = rng.integers(0, 256, (rows, columns // block.values, block.bytes), np.uint8)
        blocks[..., :2] = (normal(rng, *blocks.shape[:2], 1) / 64).astype(np.float16).view(np.uint8)
        return Weight(format, blocks.reshape(rows, -1))
    values = normal(rng, rows, columns)
    if format == "BF16":
        return Weight(format, (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8))
    return Weight(format, values.astype(np.float16 if format == "F16" else np.float32).view(np.uint8))


def weight(rng: np.random.Generator, format: Format, rows: int, columns: int) -> Weight:
    unscaled = unscaled_weight(rng, format, rows, columns)
    scale = columns**-0.5 / float(unscaled.decode(slice(64)).std())
    return Weight(format, unscaled.data, unscaled.block_scales, scale)
