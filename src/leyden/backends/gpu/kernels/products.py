"""Matrix products.

The weights are the left operand and the tokens the right. That way round, every size of tile gets the same
instruction and the same order of summation, and so a token's result does not depend on its company.
"""

import triton
import triton.language as tl

from leyden.backends.gpu.kernels.common import kernel, row_of
from leyden.backends.gpu.kernels.weights import BAND, STEP, band_of, load_tile, output_scales


@triton.jit
def load_inputs(x_rows: tl.tensor, step: tl.tensor, inputs: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    """[STEP, tokens]. RAGGED says that the inputs do not fill their last step."""
    column = tl.arange(0, STEP)[:, None]
    at = x_rows[None, :] + column + step * STEP
    return tl.load(at, column + step * STEP < inputs, 0.0) if RAGGED else tl.load(at)


@triton.jit
def add_product(total: tl.tensor, weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """In the type of x. For float32 the default would be TF32, which keeps only 10 bits."""
    return tl.dot(weights.to(x.dtype), x, total, input_precision="ieee")


@triton.jit
def product(
    band: tl.tensor, line: tl.tensor, x_rows: tl.tensor, first_step: tl.tensor, steps: tl.tensor, inputs: tl.tensor,
    PACKING: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, tokens], over some steps, and without the outputs' scales."""
    total = tl.zeros((band.shape[0], x_rows.shape[0]), tl.float32)
    for step in range(first_step, first_step + steps):
        total = add_product(total, load_tile(band, line, step, PACKING), load_inputs(x_rows, step, inputs, RAGGED))
    return total


@kernel
def linear(
    x: tl.tensor, x_stride: tl.int32, first: tl.tensor, second: tl.tensor, third: tl.tensor,
    second_from: tl.int32, third_from: tl.int32, bands: tl.int32, y: tl.tensor, y_stride: tl.int32,
    rows: tl.int32, inputs: tl.int32, slabs: tl.int32, slab_steps: tl.int32,
    PACKING: tl.constexpr, RAGGED: tl.constexpr, FOLDS: tl.constexpr, OUTPUTS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """By up to three matrices at once, whose bands are counted through. The grid is (outputs, tokens, parts).

    The inputs are summed in slabs. A program either FOLDS them all, or stores one as a part for `fold_parts`.
    """
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    part = tl.program_id(2)

    index = tl.minimum(output // BAND, bands - 1)
    matrix = tl.where(index < second_from, first, tl.where(index < third_from, second, third))
    index -= tl.where(index < second_from, 0, tl.where(index < third_from, second_from, third_from))
    band = band_of(matrix, index, slabs * slab_steps, PACKING)
    line = output % BAND
    x_rows = row_of(x, tl.minimum(row, rows - 1), x_stride)

    scales = output_scales(band, line)[:, None]
    if FOLDS:
        total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        for slab in range(slabs):
            total += product(band, line, x_rows, slab * slab_steps, slab_steps, inputs, PACKING, RAGGED) * scales
    else:
        total = product(band, line, x_rows, part * slab_steps, slab_steps, inputs, PACKING, RAGGED) * scales
    y_rows = row_of(y, row * tl.num_programs(2) + part, y_stride)
    tl.store(y_rows[None, :] + output[:, None], total, (row < rows)[None, :] & (output < bands * BAND)[:, None])


@kernel
def shortlist(
    x: tl.tensor, x_stride: tl.int32, matrix: tl.tensor, others: tl.tensor, leading: tl.int32, count: tl.int32,
    y: tl.tensor, y_stride: tl.int32, rows: tl.int32, inputs: tl.int32,
    PACKING: tl.constexpr, RAGGED: tl.constexpr, OUTPUTS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """`count` outputs: the `leading` ones, and then the `others`. The grid is (outputs, tokens)."""
    place = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    listed = tl.load(others + (place - leading), (leading <= place) & (place < count), 0)
    output = tl.where(place < leading, place, listed)

    steps = tl.cdiv(inputs, STEP)
    band = band_of(matrix, output // BAND, steps, PACKING)
    x_rows = row_of(x, tl.minimum(row, rows - 1), x_stride)
    total = product(band, output % BAND, x_rows, 0, steps, inputs, PACKING, RAGGED)
    total *= output_scales(band, output % BAND)[:, None]
    inside = (row < rows)[None, :] & (place < count)[:, None]
    tl.store(row_of(y, row, y_stride)[None, :] + output[:, None], total, inside)
