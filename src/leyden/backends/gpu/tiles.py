"""How each kernel's work is cut into programs. Nothing is tuned at run time, since a choice could change the bits.

Only the tiles of matrix products follow the number of rows, and their order of summation does not follow the tile.
"""

from dataclasses import dataclass

from leyden.backends.gpu.devices.base import Target
from leyden.backends.gpu.layout import BAND, power_of_two

FEW_ROWS = 16  # the least that a tensor core takes
_PROGRAMS_TO_FILL = 128  # about the multiprocessors of a large GPU
_LEAST_SLAB_STEPS = 2
_MOST_ROWS_IN_PARTS = 256  # beyond which a product has enough programs without storing its slabs apart
MOST_ROWS_IN_LANES = 32
# For the interpreter, within Triton's limit of 2^20 values in a tile.
_WIDEST_OUTPUTS = 4096
_WIDEST_ROW = 1 << 17


@dataclass(frozen=True)
class ProductTile:
    outputs: int
    tokens: int
    warps: int
    stages: int


def product_tile(target: Target, rows: int, bands: int, input_type: str, sums: int = 1) -> ProductTile:
    """`sums` is how many running totals of the tile's size a program holds."""
    if target.wide:
        return ProductTile(min(power_of_two(bands * BAND), _WIDEST_OUTPUTS), FEW_ROWS if rows <= FEW_ROWS else 64, 4, 1)
    stages = 1 if target.is_amd else 4
    if input_type == "float32":  # no tensor core, and so many more registers
        return ProductTile(BAND, FEW_ROWS, 8, min(stages, 2))
    if rows <= FEW_ROWS:
        return ProductTile(BAND, FEW_ROWS, 4, stages)
    if rows <= 128 or target.is_amd:
        return ProductTile(BAND, 64, 4, min(stages, 3))
    roomy = target.shared_bytes > 128 << 10
    # From sm_90 on the tensor cores keep the sums themselves, which leaves room for a second one.
    wide_enough = roomy and (sums == 1 or target.name != "sm_80")
    return ProductTile(2 * BAND, 128 if wide_enough else 64, 8, 3 if roomy else 2)


def packed_outputs(target: Target, bands: int) -> int:
    return min(power_of_two(bands * BAND), _WIDEST_OUTPUTS) if target.wide else BAND


def slabs_for(bands: int, steps: int) -> int:
    """A matrix with few outputs would leave a GPU idle in a reply, so its inputs are summed in equal slabs."""
    choices = [slabs for slabs in range(1, max(1, steps // _LEAST_SLAB_STEPS) + 1) if steps % slabs == 0]
    return next((slabs for slabs in choices if slabs * bands >= _PROGRAMS_TO_FILL), choices[-1])


def folds_slabs(rows: int) -> bool:
    return rows > _MOST_ROWS_IN_PARTS


def attention_lanes(target: Target, rows: int) -> int:
    """The programs among which one query's spans are shared out."""
    if rows > MOST_ROWS_IN_LANES:
        return 1
    return 2 if target.wide else 32


def columns_block(target: Target, width: int, on_a_gpu: int) -> int:
    """For kernels that go along a row."""
    return min(power_of_two(width), _WIDEST_ROW if target.wide else on_a_gpu)


def warps_for(values: int, a_thread: int = 8) -> int:
    return min(max(values // (32 * a_thread), 1), 16)


@dataclass(frozen=True)
class AttentionTile:
    keys: int  # at a time
    values: int  # columns of them: a program holds a sum of that width for each query
    warps: int
    stages: int


def attention_tile(target: Target, key_block: int, has_a_window: bool) -> AttentionTile:
    """The same for any number of rows."""
    if target.is_amd:
        return AttentionTile(32, min(key_block, 64), 4, 1)
    # A span's sums and those of all spans before it nearly fill the registers. These are the tiles that spill none.
    if has_a_window:  # whose mask takes registers too
        return AttentionTile(32, min(key_block, 128), 4 if target.name == "sm_90" and key_block <= 128 else 8, 2)
    if target.name == "sm_90":
        return AttentionTile(64, key_block, 4, 2) if key_block <= 128 else AttentionTile(64, 128, 8, 1)
    return AttentionTile(64 if key_block == 128 else 32, min(key_block, 128), 8, 2)
