"""Packing the publisher's bytes into tiles, and unpacking a tile for the tensor cores. See `layout`.

A word holds pairs of codes, one of a pair in each half, so that one mask or shift serves two values. Small floats are
not converted but placed into a bfloat16's bits, which leaves them too small by a power of two. That is exact, and
needs no instruction that only some GPUs have.
"""

import triton
import triton.language as tl

from leyden.backends.gpu import layout
from leyden.backends.gpu.kernels.common import kernel, row_of

BAND = tl.constexpr(layout.BAND)
STEP = tl.constexpr(layout.STEP)
_E4M3_UNDERSIZE = tl.constexpr(2.0**120)
# An E2M1 is 2^126 too small. A block's scale can carry only 2^118 of that, and the output's scale carries the rest.
_E2M1_IN_BLOCK_SCALE = tl.constexpr(2.0**118)
_E2M1_IN_OUTPUT_SCALE = tl.constexpr(2.0**8)
_SIGNS = tl.constexpr(0x80008000)
_E2M1_BITS = tl.constexpr(0x81C081C0)
_E4M3_SIZE_BITS = tl.constexpr(0x07F007F0)
_Q4_0_BLOCK_BYTES = tl.constexpr(18)  # a float16 scale, and then 32 codes
_Q8_0_BLOCK_BYTES = tl.constexpr(34)


# Packing


@triton.jit
def _byte(rows: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(rows + index, inside, 0).to(tl.uint32)


@triton.jit
def _code(rows: tl.tensor, column: tl.tensor, inside: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """As the publisher stores it."""
    if FORMAT == "NVFP4":
        code = (_byte(rows, column // 2, inside) >> (4 * (column % 2))) & 15
    elif FORMAT == "Q4_0":
        byte = _byte(rows, column // 32 * _Q4_0_BLOCK_BYTES + 2 + column % 16, inside)
        code = (byte >> (4 * (column % 32 // 16))) & 15
    elif FORMAT == "Q8_0":
        code = _byte(rows, column // 32 * _Q8_0_BLOCK_BYTES + 2 + column % 32, inside)
    else:
        code = _byte(rows, column, inside)
    return code


@triton.jit
def _placed(code: tl.tensor, place: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """In a word. Three pairs of E2M1s need only a shift to be in place, and the fourth has the bits left over."""
    pair = place // 2
    if FORMAT == "NVFP4":
        shifted = (((code & 8) << 12) | ((code & 7) << 6)) >> (3 * pair)
        bits = tl.where(pair < 3, shifted, ((code & 12) << 11) | ((code & 3) << 10))
    elif FORMAT == "Q4_0":
        bits = code << (4 * pair)
    else:
        bits = code << (8 - 8 * pair)
    return bits << (16 * (place % 2))


@triton.jit
def _pack_codes(
    rows: tl.tensor, step: tl.tensor, inputs: tl.tensor, present: tl.tensor, PACKING: tl.constexpr
) -> tl.tensor:
    """[outputs, words]. A word's parts have no bit in common, and so can be summed."""
    rows = rows[:, None, None]
    present = present[:, None, None]
    word = tl.arange(0, PACKING.words)[None, :, None]
    FORMAT: tl.constexpr = PACKING.format
    CODES: tl.constexpr = STEP // PACKING.words  # in a word
    if CODES <= 2:  # plain floats stay in order
        byte = tl.arange(0, 4)[None, None, :]
        index = 4 * (step * PACKING.words + word) + byte
        parts = _byte(rows, index, present & (index < inputs * (4 // CODES))) << (8 * byte)
    else:
        place = tl.arange(0, CODES)[None, None, :]
        thread = word // (PACKING.words // 4)
        own = word % (PACKING.words // 4) * CODES + place  # among the thread's 16
        column = step * STEP + (own // PACKING.run * 4 + thread) * PACKING.run + own % PACKING.run
        parts = _placed(_code(rows, column, present & (column < inputs), FORMAT), place, FORMAT)
    return tl.sum(parts, 2)


@triton.jit
def _pack_block_scales(
    rows: tl.tensor, step: tl.tensor, inputs: tl.tensor, present: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Four E4M3s, placed as FP8's codes are, or two float16s."""
    place = tl.arange(0, 4)[None, :]
    if FORMAT == "NVFP4":
        block = 4 * step + place
        parts = _placed(_byte(rows[:, None], block, present[:, None] & (16 * block < inputs)), place, "FP8")
    else:
        block = 2 * step + place // 2
        start = block * (_Q4_0_BLOCK_BYTES if FORMAT == "Q4_0" else _Q8_0_BLOCK_BYTES)
        parts = _byte(rows[:, None], start + place % 2, present[:, None] & (32 * block < inputs)) << (8 * place)
    return tl.sum(parts, 1)


@kernel
def pack(
    codes: tl.tensor, codes_stride: tl.int32, scales: tl.tensor, scales_stride: tl.int32, scale: tl.float32,
    matrix: tl.tensor, rows: tl.int32, inputs: tl.int32,
    PACKING: tl.constexpr, ROW_SCALES: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (steps, tiles of outputs). What pads the last band and the last tile is zero."""
    step = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    present = output < rows
    in_a_band = output < tl.cdiv(rows, BAND) * BAND
    band = band_of(matrix, output // BAND, tl.num_programs(0), PACKING)
    tile = band + BAND + step * PACKING.tile_words
    line = output % BAND

    words = _pack_codes(row_of(codes, output, codes_stride), step, inputs, present, PACKING)
    tl.store((tile + line * PACKING.words)[:, None] + tl.arange(0, PACKING.words)[None, :], words, in_a_band[:, None])
    own_scales = row_of(scales, output, scales_stride)
    if PACKING.tile_words > BAND * PACKING.words:
        block_scales = _pack_block_scales(own_scales, step, inputs, present, tl.constexpr(PACKING.format))
        tl.store(tile + BAND * PACKING.words + line, block_scales, in_a_band)

    multiplier = tl.full((OUTPUTS,), scale, tl.float32)
    if ROW_SCALES:
        multiplier *= tl.load(own_scales.to(tl.pointer_type(tl.float32)), present, 0.0)
    if PACKING.format == "NVFP4":
        multiplier *= _E2M1_IN_OUTPUT_SCALE
    tl.store(band + line, multiplier.to(tl.uint32, bitcast=True), in_a_band & (step == 0))


# Unpacking


@triton.jit
def band_of(matrix: tl.tensor, index: tl.tensor, steps: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    return row_of(matrix, index, BAND + steps * PACKING.tile_words)


@triton.jit
def output_scales(band: tl.tensor, line: tl.tensor) -> tl.tensor:
    return tl.load(band + line).to(tl.float32, bitcast=True)


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """With one more axis, for the low and the high half."""
    low = words.to(tl.uint16).to(DTYPE, bitcast=True)
    high = (words >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return tl.join(low, high)


@triton.jit
def _in_order(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def _times(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return x * tl.full(x.shape, FACTOR, tl.float32).to(tl.bfloat16)


@triton.jit
def _e4m3(words: tl.tensor) -> tl.tensor:
    first = (words & _SIGNS) | ((words >> 4) & _E4M3_SIZE_BITS)
    second = ((words << 8) & _SIGNS) | ((words << 4) & _E4M3_SIZE_BITS)
    return _times(_halves(tl.join(first, second), tl.bfloat16), _E4M3_UNDERSIZE)


@triton.jit
def _e2m1(words: tl.tensor) -> tl.tensor:
    fourth = ((words << 1) & _SIGNS) | ((words >> 5) & 0x01000100) | ((words >> 4) & 0x00C000C0)
    pairs = _in_order(words & _E2M1_BITS, (words << 3) & _E2M1_BITS, (words << 6) & _E2M1_BITS, fourth)
    return _halves(pairs, tl.bfloat16)


@triton.jit
def _q4_0(words: tl.tensor) -> tl.tensor:
    pairs = _in_order(words, words >> 4, words >> 8, words >> 12) & 0x000F000F
    return _halves(pairs, tl.int16).to(tl.float32) - 8


@triton.jit
def _q8_0(words: tl.tensor) -> tl.tensor:
    return (_halves(tl.join(words, words << 8), tl.int16) >> 8).to(tl.float32)


@triton.jit
def _by_column(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """From thread by thread."""
    OUTPUTS: tl.constexpr = values.shape[0]
    runs = tl.reshape(values, (OUTPUTS, 4, 16 // RUN, RUN))
    return tl.reshape(tl.permute(runs, (0, 2, 1, 3)), (OUTPUTS, STEP))


@triton.jit
def _scaled(values: tl.tensor, scales: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    OUTPUTS: tl.constexpr = values.shape[0]
    blocks = tl.reshape(values, (OUTPUTS, BLOCKS, STEP // BLOCKS)) * tl.reshape(scales, (OUTPUTS, BLOCKS, 1))
    return tl.reshape(blocks, (OUTPUTS, STEP)).to(tl.bfloat16)


@triton.jit
def load_tile(band: tl.tensor, line: tl.tensor, step: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """[outputs, STEP], without the outputs' scales. Each output is given by its band and its line in that."""
    FORMAT: tl.constexpr = PACKING.format
    first = (band + BAND + line * PACKING.words)[:, None]
    offset = step * PACKING.tile_words
    if FORMAT == "BF16":
        tile = tl.load(first.to(tl.pointer_type(tl.bfloat16)) + tl.arange(0, STEP)[None, :] + 2 * offset)
    elif FORMAT == "F16":
        tile = tl.load(first.to(tl.pointer_type(tl.float16)) + tl.arange(0, STEP)[None, :] + 2 * offset)
    elif FORMAT == "F32":
        tile = tl.load(first.to(tl.pointer_type(tl.float32)) + tl.arange(0, STEP)[None, :] + offset)
    else:
        words = tl.load(first + tl.arange(0, PACKING.words)[None, :] + offset)
        if FORMAT == "FP8":
            tile = _by_column(_e4m3(words), PACKING.run)
        else:
            scales = tl.load((band + BAND + BAND * PACKING.words + line)[:, None] + offset)
            if FORMAT == "NVFP4":
                tile = _scaled(_by_column(_e2m1(words), PACKING.run), _times(_e4m3(scales), _E2M1_IN_BLOCK_SCALE), 4)
            else:
                codes = _q4_0(words) if FORMAT == "Q4_0" else _q8_0(words)
                tile = _scaled(_by_column(codes, PACKING.run), _halves(scales, tl.float16).to(tl.float32), 2)
    return tile


@kernel
def embed(
    table: tl.tensor, ids: tl.tensor, y: tl.tensor, y_stride: tl.int32, rows: tl.int32,
    PACKING: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (steps, tiles of tokens). A draw that failed leaves a negative id, which reads as 0."""
    step = tl.program_id(0)
    row = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    token = tl.maximum(tl.load(ids + row, row < rows, 0), 0)
    band = band_of(table, token // BAND, tl.num_programs(0), PACKING)
    values = load_tile(band, token % BAND, step, PACKING).to(tl.float32) * output_scales(band, token % BAND)[:, None]
    columns = step * STEP + tl.arange(0, STEP)
    tl.store(row_of(y, row, y_stride)[:, None] + columns[None, :], values, (row < rows)[:, None])
