"""What several kernels need."""

import triton
import triton.language as tl

from leyden.backends.gpu import layout

# Triton compiles a kernel anew for an integer that is 1, or a multiple of 16. Those that vary from step to step must
# not have that effect, since another binary might sum in another order.
_VARYING = ["rows", "parts", "slabs", "slab_steps", "lanes", "count", "leading"]
_NO_GAIN = ["second_from", "third_from", "bands", "skip", "heads"]  # these would only add to the time of compiling
kernel = triton.jit(do_not_specialize=_VARYING + _NO_GAIN)

FIRST_ROW = tl.constexpr(layout.FIRST_ROW)
COUNT = tl.constexpr(layout.COUNT)
POSITION = tl.constexpr(layout.POSITION)
KEPT = tl.constexpr(layout.KEPT)
SEGMENT_FIELDS = tl.constexpr(layout.SEGMENT_FIELDS)
INFINITY = tl.constexpr(float("inf"))
_LARGEST_HALF = tl.constexpr(65504.0)
_PARTS_AT_ONCE = tl.constexpr(8)


@triton.jit
def load_segment(segments: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its first row, its number of rows, its first position, and how many rows reach the recurrent state."""
    entry = segments + index * SEGMENT_FIELDS
    return tl.load(entry + FIRST_ROW), tl.load(entry + COUNT), tl.load(entry + POSITION), tl.load(entry + KEPT)


@triton.jit
def row_of(x: tl.tensor, row: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """In 64 bits, since pools and large steps pass 2^31 values."""
    return x + tl.cast(row, tl.int64) * stride


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float16 saturates."""
    if tl.float16 == DTYPE:
        x = tl.where(x > _LARGEST_HALF, _LARGEST_HALF, tl.where(x < -_LARGEST_HALF, -_LARGEST_HALF, x))
    return x.to(DTYPE)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def relu2(x: tl.tensor) -> tl.tensor:
    positive = tl.where(x < 0, 0.0, x)
    return positive * positive


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Near 0, where 1 + x would lose most of x, by the series."""
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4))))
    return tl.where(tl.abs(x) < 1 / 32, series, tl.log(1 + x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def fold_parts(
    terms: tl.tensor, stride: tl.tensor, row: tl.tensor, parts: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """The sum, in order, of the `parts` consecutive rows of `terms` that make up one row."""
    total = tl.zeros(columns.shape, tl.float32)
    for first in range(0, parts, _PARTS_AT_ONCE):
        for offset in tl.static_range(_PARTS_AT_ONCE):  # unrolled, so that the loads overlap
            part = first + offset
            total += tl.load(row_of(terms, row * parts + part, stride) + columns, inside & (part < parts), 0.0)
    return total
