"""Launching the ops that take each row by itself."""

from collections.abc import Iterable, Sequence

import numpy as np

from leyden.backends.gpu import tiles
from leyden.backends.gpu.devices.base import Buffer
from leyden.backends.gpu.layout import blocks_of, power_of_two
from leyden.backends.gpu.stream import Addresses, Rows, Stream
from leyden.backends.gpu.tensors import Sum

_BLOCK = 1024
ZEROS = 0  # as the address of a row to copy


def elementwise(
    stream: Stream, op: str, x: Rows, other: Rows | None = None, *, dtype: str = "float32", into: Rows | None = None,
    run: int = 0,
) -> Rows:  # fmt: skip
    y = into or stream.rows(x.count, x.width, dtype)
    block = tiles.columns_block(stream.target, y.width, _BLOCK)
    stream.launch(
        "rows.elementwise", (y.count, blocks_of(y.width, block)), *x.arguments, *(other or x).arguments, *y.arguments,
        y.width, OP=op, RUN=run, BLOCK=block, warps=tiles.warps_for(block),
    )  # fmt: skip
    return y


def add(stream: Stream, rows: int, total: Sum) -> Rows:
    terms = total.terms
    y = stream.rows(rows, (total.x or terms).width)
    block = tiles.columns_block(stream.target, y.width, _BLOCK)
    stream.launch(
        "rows.add", (rows, blocks_of(y.width, block)), *(total.x or terms).arguments, *terms.arguments, total.parts,
        *y.arguments, y.width, WITH_X=total.x is not None, BLOCK=block, warps=tiles.warps_for(block, a_thread=4),
    )  # fmt: skip
    return y


def norm(
    stream: Stream, x: Rows, weight: Rows, eps: float, groups: int, plus: tuple[Rows, int, Rows] | None = None
) -> tuple[Rows, Rows]:
    """In float32 and in bfloat16. `plus` has terms to add first, how many a row has, and where to store the sum."""
    return _norm(stream, x, plus or (x, 0, x), weight, eps, groups, gated=False)


def gated_norm(stream: Stream, x: Rows, gate: Rows, weight: Rows, eps: float, groups: int) -> tuple[Rows, Rows]:
    return _norm(stream, x, (gate, 0, x), weight, eps, groups, gated=True)


def _norm(
    stream: Stream, x: Rows, plus: tuple[Rows, int, Rows], weight: Rows, eps: float, groups: int, gated: bool
) -> tuple[Rows, Rows]:
    other, parts, total = plus
    y = stream.rows(x.count, x.width)
    rounded = stream.rows(x.count, x.width, "bfloat16")
    width = x.width // groups
    block = power_of_two(width)
    stream.launch(
        "rows.rms_norm", (x.count, groups), *x.arguments, *other.arguments, parts, weight.pointer, float(eps),
        total.pointer, y.pointer, rounded.pointer, y.stride,
        GATED=gated, WIDTH=width, BLOCK=block, warps=tiles.warps_for(block),
    )  # fmt: skip
    return y, rounded


def copy_rows(stream: Stream, sources: Addresses, targets: Addresses, width: int, buffers: Iterable[Buffer]) -> None:
    """Of float32, between any addresses within those buffers."""
    addresses = stream.put(np.stack([sources, targets], axis=1))
    block = tiles.columns_block(stream.target, width, _BLOCK)
    stream.launch(
        "rows.copy_rows", (len(sources), blocks_of(width, block)), addresses, width,
        BLOCK=block, warps=tiles.warps_for(block), reaches=list(buffers),
    )  # fmt: skip


def take(stream: Stream, x: Rows, rows: Sequence[int]) -> Rows:
    """The copy is misaligned just as x is: Triton compiles by alignment, and another binary may sum differently."""
    misalignment = x.pointer.data_ptr() % 16 // 4
    y = stream.rows(len(rows), misalignment + x.width).columns(misalignment, x.width)
    copy_rows(stream, x.addresses(rows), y.addresses(), x.width, [x.pointer.buffer, y.pointer.buffer])
    return y


def stack(stream: Stream, parts: Sequence[Rows]) -> Rows:
    y = stream.rows(sum(part.count for part in parts), parts[0].width)
    sources = np.concatenate([part.addresses() for part in parts])
    copy_rows(stream, sources, y.addresses(), y.width, [rows.pointer.buffer for rows in (y, *parts)])
    return y
