"""Routing, and the experts' products.

A *pick* is one row's choice of one expert, and is numbered row * PICKS + place. Each pick's result has a row of its
own, so that a token's results can be added in the order chosen. A shared expert that is as wide as several routed ones
counts as that many more, which every row picks.
"""

import triton
import triton.language as tl

from leyden.backends.gpu.kernels.common import INFINITY, fold_parts, kernel, narrowed, relu2, row_of, sigmoid, silu
from leyden.backends.gpu.kernels.products import add_product, load_inputs, product
from leyden.backends.gpu.kernels.weights import BAND, STEP, band_of, load_tile, output_scales

_LEAST_RANK = tl.constexpr(-3e38)
_NO_PICK = tl.constexpr(2**30)


@kernel
def route(
    logits: tl.tensor, logits_stride: tl.int32, parts: tl.int32, bias: tl.tensor, scale: tl.float32,
    live_rows: tl.tensor, chosen: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PICKS: tl.constexpr, SOFTMAX: tl.constexpr, NORMALISE: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr, PICKS_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows). A row that only pads a graph picks expert -1, so that no weights are read for it."""
    row = tl.program_id(0)
    expert = tl.arange(0, EXPERTS_BLOCK)
    real = expert < EXPERTS
    values = fold_parts(logits, logits_stride, row, parts, expert, real)
    if SOFTMAX:
        values = tl.where(real, values, -INFINITY)
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(values)
    rank = scores + tl.load(bias + expert, real, 0.0)
    rank = tl.where(rank > _LEAST_RANK, rank, _LEAST_RANK)  # NaN too, so that the choice is always a real expert
    rank = tl.where(real, rank, -INFINITY)

    place = tl.arange(0, PICKS_BLOCK)
    picked = EXPERTS + place - TOP_K
    shares = tl.zeros((PICKS_BLOCK,), tl.float32)
    total = 0.0
    for turn in range(TOP_K):
        best = tl.argmax(rank, 0)
        score = tl.sum(tl.where(expert == best, scores, 0.0))
        rank = tl.where(expert == best, -INFINITY, rank)
        picked = tl.where(place == turn, best, picked)
        shares = tl.where(place == turn, score, shares)
        total += score
    if NORMALISE:
        shares /= total + 1e-20
    tl.store(chosen + row * PICKS + place, tl.where(row < tl.load(live_rows), picked, -1), place < PICKS)
    tl.store(weights + row * PICKS + place, tl.where(place < TOP_K, shares * scale, 1.0), place < PICKS)


@kernel
def group(
    chosen: tl.tensor, members: tl.tensor, counts: tl.tensor, rows: tl.int32, PICKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Lists each expert's picks in `members`, which is [experts, rows]. The grid is (experts)."""
    expert = tl.program_id(0)
    found = 0
    for first in range(0, rows * PICKS, BLOCK):
        pick = first + tl.arange(0, BLOCK)
        own = (tl.load(chosen + pick, pick < rows * PICKS, -1) == expert).to(tl.int32)
        tl.store(members + expert * rows + found + tl.cumsum(own) - 1, pick, own > 0)
        found += tl.sum(own)
    tl.store(counts + expert, found)


@triton.jit
def _tile_among_few(
    chosen: tl.tensor, rows: tl.tensor, PICKS: tl.constexpr, PICKS_BLOCK: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """With no more rows than a tile holds, there is a program for each pick. An expert's first takes them all."""
    expert = tl.load(chosen + tl.program_id(1))
    row = tl.arange(0, TOKENS)[:, None]
    place = tl.arange(0, PICKS_BLOCK)[None, :]
    pick = row * PICKS + place
    same = tl.load(chosen + pick, (row < rows) & (place < PICKS), -1) == expert
    picks = tl.min(tl.where(same, pick, _NO_PICK), 1)
    return tl.where(tl.min(picks) == tl.program_id(1), expert, -1), picks


@triton.jit
def _tile_among_many(
    members: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    GROUPS: tl.constexpr, GROUPS_BLOCK: tl.constexpr, TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The experts' tiles are counted through. The grid has room for the most that there could be."""
    each = tl.arange(0, GROUPS_BLOCK)
    sizes = tl.load(counts + each, each < GROUPS, 0)
    tiles = tl.cdiv(sizes, TOKENS)
    earlier = tl.cumsum(tiles) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32))
    size = tl.sum(tl.where(each == expert, sizes, 0))
    member = (tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
    picks = tl.load(members + expert * rows + member, member < size, _NO_PICK)
    return tl.where(expert < GROUPS, expert, -1), picks


@triton.jit
def _gated_product(
    up: tl.tensor, gate: tl.tensor, line: tl.tensor, x_rows: tl.tensor, inputs: tl.tensor,
    PACKING: tl.constexpr, GATE_PACKING: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    ups = tl.zeros((up.shape[0], x_rows.shape[0]), tl.float32)
    gates = tl.zeros_like(ups)
    for step in range(tl.cdiv(inputs, STEP)):
        x = load_inputs(x_rows, step, inputs, RAGGED)
        ups = add_product(ups, load_tile(up, line, step, PACKING), x)
        gates = add_product(gates, load_tile(gate, line, step, GATE_PACKING), x)
    return ups * output_scales(up, line)[:, None] * silu(gates * output_scales(gate, line)[:, None])


@kernel
def project(
    x: tl.tensor, x_stride: tl.int32, matrices: tl.tensor, gates: tl.tensor, shared: tl.tensor,
    chosen: tl.tensor, weights: tl.tensor, members: tl.tensor, counts: tl.tensor,
    y: tl.tensor, y_stride: tl.int32, rows: tl.int32, inputs: tl.int32, bands: tl.int32,
    DOWN: tl.constexpr, PACKING: tl.constexpr, GATE_PACKING: tl.constexpr, RAGGED: tl.constexpr,
    EXPERTS: tl.constexpr, SHARED: tl.constexpr, PICKS: tl.constexpr, GROUPED: tl.constexpr, BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Up, with the activation, or DOWN, with the pick's weight. The grid is (outputs, tiles of picks)."""
    if GROUPED:
        expert, picks = _tile_among_many(members, counts, rows, EXPERTS + SHARED, BLOCK, TOKENS)
    else:
        expert, picks = _tile_among_few(chosen, rows, PICKS, BLOCK, TOKENS)
    if expert < 0:
        return
    present = picks != _NO_PICK
    picks = tl.where(present, picks, tl.min(picks))
    x_rows = row_of(x, picks if DOWN else picks // PICKS, x_stride)

    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    index = tl.minimum(output // BAND, bands - 1)
    line = output % BAND
    steps = tl.cdiv(inputs, STEP)
    band = band_of(matrices, expert * bands + index, steps, PACKING)
    tiles = band  # which `product` takes to follow the scales
    if SHARED:
        part = expert - EXPERTS
        if DOWN:  # a part has some of each band's tiles
            band = tl.where(part < 0, band, band_of(shared, index, SHARED * steps, PACKING))
            tiles = band + tl.maximum(part, 0) * steps * PACKING.tile_words
        else:  # a part has some of the bands
            band = tl.where(part < 0, band, band_of(shared, part * bands + index, steps, PACKING))
            tiles = band

    if GATE_PACKING is not None:
        gate = band_of(gates, expert * bands + index, steps, GATE_PACKING)
        values = _gated_product(band, gate, line, x_rows, inputs, PACKING, GATE_PACKING, RAGGED)
    else:
        values = product(tiles, line, x_rows, 0, steps, inputs, PACKING, RAGGED) * output_scales(band, line)[:, None]
        values = values * tl.load(weights + picks)[None, :] if DOWN else relu2(values)
    inside = present[None, :] & (output < bands * BAND)[:, None]
    tl.store(row_of(y, picks, y_stride)[None, :] + output[:, None], narrowed(values, y.dtype.element_ty), inside)
