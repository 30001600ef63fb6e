"""Rotary positions, and attention over pages.

A layer's part of a page is, for each KV head, its keys and then its values, each [PAGE_TOKENS, head_dim]. If they are
int8, each is followed by a float32 scale for each token. `pages` begins with where each segment's own list begins.
With a RING of so many pages, the cache is a part of the slots, and `pages` is the table of slots.
"""

import math

import triton
import triton.language as tl

from leyden.backends import base
from leyden.backends.gpu import layout
from leyden.backends.gpu.kernels.common import INFINITY, kernel, load_segment, narrowed, row_of

_PAGE_TOKENS = tl.constexpr(base.PAGE_TOKENS)
_SPAN_TOKENS = tl.constexpr(layout.SPAN_TOKENS)
_SPANS_A_DOUBLING = tl.constexpr(layout.SPANS_A_DOUBLING)
_MOST_SPANS = tl.constexpr(layout.MOST_SPANS)
_QUERY_ROWS = tl.constexpr(layout.QUERY_ROWS)
_NO_END = tl.constexpr(2**31 - 1)
_LEAST_SCORE = tl.constexpr(-1e30)  # finite, so that a span in which a row sees nothing leaves that row as it is
_MOST_EXPONENT = tl.constexpr(126.0)
_LOG2_E = tl.constexpr(math.log2(math.e))
_TURN = tl.constexpr(math.tau)


@triton.jit
def _position(segments: tl.tensor, segment: tl.tensor, row: tl.tensor) -> tl.tensor:
    first, _, position, _ = load_segment(segments, segment)
    return position + row - first


@triton.jit
def _end(segments: tl.tensor, segment: tl.tensor) -> tl.tensor:
    _, count, position, _ = load_segment(segments, segment)
    return position + count


@triton.jit
def _cos_and_sin(angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In float64, since angles reach millions of turns: the series at an eighth of the angle, doubled three times."""
    turn = tl.full((1,), _TURN, tl.float64)
    turns = angle.to(tl.float64) * tl.full((1,), 1 / _TURN, tl.float64)
    x = (turns - tl.floor(turns + 0.5)) * turn * 0.125
    cos = tl.full(x.shape, 1, tl.float64)
    sin = tl.full(x.shape, 1, tl.float64)
    for power in tl.static_range(10, 0, -2):
        cos = 1 - cos * x * x * tl.full((1,), 1 / (power * (power - 1)), tl.float64)
        sin = 1 - sin * x * x * tl.full((1,), 1 / (power * (power + 1)), tl.float64)
    sin *= x
    for _ in tl.static_range(3):
        cos, sin = cos * cos - sin * sin, 2 * sin * cos
    return cos.to(tl.float32), sin.to(tl.float32)


@kernel
def rope(
    x: tl.tensor, x_stride: tl.int32, frequencies: tl.tensor, segments: tl.tensor, row_segments: tl.tensor,
    y: tl.tensor, y_stride: tl.int32, heads: tl.int32, magnitude: tl.float32,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows)."""
    row = tl.program_id(0)
    segment = tl.load(row_segments + row)
    if segment < 0:
        return
    column = tl.arange(0, BLOCK)
    inside = column < HEAD_DIM
    turned = column < 2 * PAIRS
    pair = column % PAIRS
    is_second = column >= PAIRS
    cos, sin = _cos_and_sin(_position(segments, segment, row).to(tl.float32) * tl.load(frequencies + pair))
    cos *= magnitude
    sin *= magnitude
    first_column = 2 * pair if INTERLEAVED else pair
    second_column = first_column + (1 if INTERLEAVED else PAIRS)
    for head in range(heads):
        own = row_of(x, row, x_stride) + head * HEAD_DIM
        first = tl.load(own + tl.where(turned, first_column, column), inside)
        second = tl.load(own + second_column)
        values = tl.where(is_second, second * cos + first * sin, first * cos - second * sin)
        tl.store(row_of(y, row, y_stride) + head * HEAD_DIM + column, tl.where(turned, values, first), inside)


@triton.jit
def _page(
    pages: tl.tensor, segment: tl.tensor, position: tl.tensor, SHEETS: tl.constexpr, RING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The frame that holds a position, and the first of its page's sheets there."""
    number = position // _PAGE_TOKENS
    if RING:
        frame, first_sheet = tl.load(pages + 2 * segment), number % RING * SHEETS
    else:
        frame, first_sheet = tl.load(pages + tl.load(pages + segment) + number), 0
    return frame, first_sheet


@triton.jit
def _sheet(
    cache: tl.tensor, cache_stride: tl.tensor, frame: tl.tensor, index: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """One head's keys or values in a page. They are counted in that order."""
    SCALES: tl.constexpr = 4 if cache.dtype.element_ty == tl.int8 else 0
    return row_of(cache, frame, cache_stride) + index * _PAGE_TOKENS * (HEAD_DIM + SCALES)


@triton.jit
def _scales(sheet: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return (sheet + _PAGE_TOKENS * HEAD_DIM).to(tl.pointer_type(tl.float32))


@kernel
def remember(
    k: tl.tensor, k_stride: tl.int32, v: tl.tensor, v_stride: tl.int32, cache: tl.tensor, cache_stride: tl.int32,
    pages: tl.tensor, segments: tl.tensor, row_segments: tl.tensor,
    SHEETS: tl.constexpr, HEAD_DIM: tl.constexpr, RING: tl.constexpr, SHEETS_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows, sheets)."""
    row = tl.program_id(0)
    segment = tl.load(row_segments + row)
    if segment < 0:
        return
    position = _position(segments, segment, row)
    if RING:  # noqa: SIM102  (the first is settled when it is compiled)
        if _end(segments, segment) - position > RING * _PAGE_TOKENS:  # a later row has its place
            return
    frame, first_sheet = _page(pages, segment, position, SHEETS, RING)
    token = position % _PAGE_TOKENS
    index = tl.program_id(1) * SHEETS_BLOCK + tl.arange(0, SHEETS_BLOCK)[:, None]
    sheet = _sheet(cache, cache_stride, frame, first_sheet + index, HEAD_DIM)

    column = tl.arange(0, BLOCK)[None, :]
    inside = (index < SHEETS) & (column < HEAD_DIM)
    source = tl.where(index % 2 == 0, row_of(k, row, k_stride), row_of(v, row, v_stride)) + index // 2 * HEAD_DIM
    values = tl.load(source + column, inside, 0.0)
    if cache.dtype.element_ty == tl.int8:
        values = narrowed(values, tl.float16).to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) / 127
        tl.store(_scales(sheet, HEAD_DIM) + token, scale, index < SHEETS)
        values = tl.floor(values / scale + 0.5)
    tl.store(sheet + token * HEAD_DIM + column, narrowed(values, cache.dtype.element_ty), inside)


@triton.jit
def _recall(
    sheet: tl.tensor, token: tl.tensor, column: tl.tensor, written: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """[tokens, columns] in float16. What has not been written may be anything, even NaN, and so is not read."""
    inside = written[:, None] & (column < HEAD_DIM)[None, :]
    values = tl.load(sheet + token[:, None] * HEAD_DIM + column[None, :], inside, 0.0)
    if sheet.dtype.element_ty == tl.int8:
        values = values.to(tl.float32) * tl.load(_scales(sheet, HEAD_DIM) + token[:, None], written[:, None], 0.0)
    return values.to(tl.float16)


@triton.jit
def _span_start(span: tl.tensor) -> tl.tensor:
    doublings = tl.maximum(span // _SPANS_A_DOUBLING - 1, 0)
    start = ((span - doublings * _SPANS_A_DOUBLING) * _SPAN_TOKENS) << doublings
    return tl.where(span < _MOST_SPANS, start, _NO_END)


@triton.jit
def _fold(
    top: tl.tensor, mass: tl.tensor, total: tl.tensor, span_top: tl.tensor, span_mass: tl.tensor, span_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a span to those before it. Each has its top score, and its sums of weights and values relative to that."""
    new_top = tl.maximum(top, span_top)
    old = tl.exp2(top - new_top)
    new = tl.exp2(span_top - new_top)
    return new_top, mass * old + span_mass * new, total * old[:, None] + span_total * new[:, None]


@triton.jit
def _sink_mass(sinks: tl.tensor, head: tl.tensor, present: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.minimum(tl.load(sinks + head, present, 0.0) * _LOG2_E - top, _MOST_EXPONENT))


@triton.jit
def _store_result(
    y: tl.tensor, rounded: tl.tensor, offsets: tl.tensor, mass: tl.tensor, total: tl.tensor, inside: tl.tensor
) -> None:
    values = total * (1 / tl.where(mass == 0, 1.0, mass))[:, None]
    tl.store(y + offsets, values, inside)
    tl.store(rounded + offsets, values.to(tl.bfloat16), inside)


@kernel
def attend(
    q: tl.tensor, q_stride: tl.int32, cache: tl.tensor, cache_stride: tl.int32,
    pages: tl.tensor, segments: tl.tensor, row_segments: tl.tensor, skip: tl.int32,
    span_sums: tl.tensor, span_totals: tl.tensor, lanes: tl.int32,
    sinks: tl.tensor, y: tl.tensor, rounded: tl.tensor, y_stride: tl.int32,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    RING: tl.constexpr, WINDOW: tl.constexpr, CAUSAL: tl.constexpr, SINKS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows, KV heads times blocks of values, lanes). A tile is a GROUP of heads for a few tokens.

    One lane folds all spans itself. More share the spans out, and store each for `merge`.
    """
    TOKENS: tl.constexpr = _QUERY_ROWS // GROUP_BLOCK
    VALUE_BLOCKS: tl.constexpr = (HEAD_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    first_row = tl.num_programs(0) - 1 - tl.program_id(0)  # late rows take longest, and so start first
    segment = tl.load(row_segments + first_row)
    if segment < 0:
        return
    first, count, position, _ = load_segment(segments, segment)
    start = first_row - first
    end = position + (tl.minimum(start + TOKENS, count) if CAUSAL else count)
    span = tl.program_id(2)
    if (start % TOKENS != 0) | (_span_start(span) >= end):
        return

    kv_head = tl.program_id(1) // VALUE_BLOCKS
    token = tl.arange(0, _QUERY_ROWS) // GROUP_BLOCK
    member = tl.arange(0, _QUERY_ROWS) % GROUP_BLOCK
    present = (start + token < count) & (member < GROUP)
    row = first_row + token
    head = kv_head * GROUP + member
    own_position = position + start + token
    key_column = tl.arange(0, KEY_BLOCK)
    value_column = tl.program_id(1) % VALUE_BLOCKS * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    inside = present[:, None] & (value_column < HEAD_DIM)[None, :]

    own_queries = (row_of(q, row, q_stride) + head * HEAD_DIM)[:, None] + key_column[None, :]
    queries = narrowed(tl.load(own_queries, present[:, None] & (key_column < HEAD_DIM)[None, :], 0.0), tl.float16)
    begin = tl.maximum(position + start + 1 - WINDOW, 0) if WINDOW else 0  # of what any of its rows sees

    top = tl.full((_QUERY_ROWS,), _LEAST_SCORE, tl.float32)
    mass = tl.zeros((_QUERY_ROWS,), tl.float32)
    total = tl.zeros((_QUERY_ROWS, VALUE_BLOCK), tl.float32)
    while _span_start(span) < end:
        span_top = tl.full((_QUERY_ROWS,), _LEAST_SCORE, tl.float32)
        span_mass = tl.zeros((_QUERY_ROWS,), tl.float32)
        span_total = tl.zeros((_QUERY_ROWS, VALUE_BLOCK), tl.float32)
        span_begin = tl.maximum(_span_start(span), begin // KEYS * KEYS)
        for first_key in range(span_begin, tl.minimum(_span_start(span + 1), end), KEYS):
            frame, first_sheet = _page(pages, segment, first_key, 2 * HEADS // GROUP, RING)
            key = first_key + tl.arange(0, KEYS)
            in_page = first_key % _PAGE_TOKENS + tl.arange(0, KEYS)
            written = (key >= begin) & (key < end) if WINDOW else key < end
            key_sheet = _sheet(cache, cache_stride, frame, first_sheet + 2 * kv_head, HEAD_DIM)
            value_sheet = _sheet(cache, cache_stride, frame, first_sheet + 2 * kv_head + 1, HEAD_DIM)
            keys = _recall(key_sheet, in_page, key_column, written, HEAD_DIM)
            values = _recall(value_sheet, in_page, value_column, written, HEAD_DIM)

            seen = (key[None, :] >= skip) & (key[None, :] <= (own_position[:, None] if CAUSAL else end - 1))
            if WINDOW:
                seen &= key[None, :] > own_position[:, None] - WINDOW
            scores = tl.dot(queries, tl.trans(keys)) * (_LOG2_E * HEAD_DIM**-0.5)
            scores = tl.where(seen, scores, -INFINITY)
            new_top = tl.maximum(span_top, tl.max(scores, 1))
            weights = tl.exp2(scores - new_top[:, None])
            shrink = tl.exp2(span_top - new_top)
            span_mass = span_mass * shrink + tl.sum(weights, 1)
            span_total = tl.dot(weights.to(tl.float16), values, span_total * shrink[:, None])
            span_top = new_top
        if lanes == 1:
            top, mass, total = _fold(top, mass, total, span_top, span_mass, span_total)
        else:
            entry = (row * HEADS + head) * _MOST_SPANS + span
            tl.store(span_sums + 2 * entry, span_top, present)
            tl.store(span_sums + 2 * entry + 1, span_mass, present)
            tl.store(span_totals + entry[:, None] * HEAD_DIM + value_column[None, :], span_total, inside)
        span += lanes
    if lanes == 1:
        if SINKS:
            mass += _sink_mass(sinks, head, present, top)
        offsets = (row.to(tl.int64) * y_stride + head * HEAD_DIM)[:, None] + value_column[None, :]
        _store_result(y, rounded, offsets, mass, total, inside)


@kernel
def merge(
    span_sums: tl.tensor, span_totals: tl.tensor, segments: tl.tensor, row_segments: tl.tensor,
    sinks: tl.tensor, y: tl.tensor, rounded: tl.tensor, y_stride: tl.int32,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr, SINKS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows, heads)."""
    row = tl.program_id(0)
    segment = tl.load(row_segments + row)
    if segment < 0:
        return
    starts = _span_start(tl.arange(0, _MOST_SPANS))
    last_seen = _position(segments, segment, row) if CAUSAL else _end(segments, segment) - 1
    spans = tl.sum((starts <= last_seen).to(tl.int32))
    head = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)
    present = head < HEADS
    column = tl.arange(0, BLOCK)[None, :]
    inside = present[:, None] & (column < HEAD_DIM)

    top = tl.full((HEADS_BLOCK,), _LEAST_SCORE, tl.float32)
    mass = tl.zeros((HEADS_BLOCK,), tl.float32)
    total = tl.zeros((HEADS_BLOCK, BLOCK), tl.float32)
    for span in tl.range(spans, num_stages=8):
        entry = (row * HEADS + head) * _MOST_SPANS + span
        span_top = tl.load(span_sums + 2 * entry, present, 0.0)
        span_mass = tl.load(span_sums + 2 * entry + 1, present, 0.0)
        span_total = tl.load(span_totals + entry[:, None] * HEAD_DIM + column, inside, 0.0)
        top, mass, total = _fold(top, mass, total, span_top, span_mass, span_total)
    if SINKS:
        mass += _sink_mass(sinks, head, present, top)
    _store_result(y, rounded, row * y_stride + head[:, None] * HEAD_DIM + column, mass, total, inside)
