"""Ops that take each row by itself: sums, norms, gates and copies."""

import triton.language as tl

from leyden.backends.gpu.kernels.common import INFINITY, fold_parts, kernel, narrowed, relu2, row_of, sigmoid, silu


@kernel
def elementwise(
    x: tl.tensor, x_stride: tl.int32, other: tl.tensor, other_stride: tl.int32, y: tl.tensor, y_stride: tl.int32,
    width: tl.int32, OP: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows, columns). y may be of a narrower type. With a RUN, every second run of x is passed over."""
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    if OP == "minus infinity":
        values = tl.full((BLOCK,), -INFINITY, tl.float32)
    else:
        values = tl.load(row_of(x, row, x_stride) + (column + column // RUN * RUN if RUN else column), inside)
    if OP == "relu2":
        values = relu2(values)
    elif OP == "silu gate":
        values *= silu(tl.load(row_of(other, row, other_stride) + column, inside))
    elif OP == "sigmoid gate":
        values *= sigmoid(tl.load(row_of(other, row, other_stride) + column, inside))
    elif OP == "one sigmoid gate":
        values *= sigmoid(tl.load(row_of(other, row, other_stride)))
    tl.store(row_of(y, row, y_stride) + column, narrowed(values, y.dtype.element_ty), inside)


@kernel
def add(
    x: tl.tensor, x_stride: tl.int32, terms: tl.tensor, terms_stride: tl.int32, parts: tl.int32,
    y: tl.tensor, y_stride: tl.int32, width: tl.int32, WITH_X: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows, columns)."""
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    total = fold_parts(terms, terms_stride, row, parts, column, inside)
    if WITH_X:
        total += tl.load(row_of(x, row, x_stride) + column, inside)
    tl.store(row_of(y, row, y_stride) + column, total, inside)


@kernel
def rms_norm(
    x: tl.tensor, x_stride: tl.int32, other: tl.tensor, other_stride: tl.int32, parts: tl.int32,
    weight: tl.tensor, eps: tl.float32, total: tl.tensor, y: tl.tensor, rounded: tl.tensor, y_stride: tl.int32,
    GATED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Of x GATED by `other`, or of x plus any `parts` of `other`, a sum that is stored as `total`.

    The grid is (rows, groups of WIDTH). The result is also stored `rounded`, for the product that follows.
    """
    row = tl.program_id(0)
    inside = tl.arange(0, BLOCK) < WIDTH
    column = tl.program_id(1) * WIDTH + tl.arange(0, BLOCK)
    values = tl.load(row_of(x, row, x_stride) + column, inside, 0.0)
    if GATED:
        values *= silu(tl.load(row_of(other, row, other_stride) + column, inside, 0.0))
    else:
        values += fold_parts(other, other_stride, row, parts, column, inside)
        tl.store(row_of(total, row, y_stride) + column, values, inside & (parts > 0))
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= tl.load(weight + column, inside, 0.0)
    tl.store(row_of(y, row, y_stride) + column, values, inside)
    tl.store(row_of(rounded, row, y_stride) + column, values.to(tl.bfloat16), inside)


@kernel
def copy_rows(addresses: tl.tensor, width: tl.int32, BLOCK: tl.constexpr) -> None:
    """`addresses` has each row's source and target. A source of 0 gives zeros. The grid is (rows, columns)."""
    source = tl.load(addresses + 2 * tl.program_id(0))
    target = tl.load(addresses + 2 * tl.program_id(0) + 1)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source.to(tl.pointer_type(tl.float32)) + column, (column < width) & (source != 0), 0.0)
    tl.store(target.to(tl.pointer_type(tl.float32)) + column, values, column < width)
