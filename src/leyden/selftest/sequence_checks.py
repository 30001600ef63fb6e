"""The ops that keep state: against the reference, and to the bit however a sequence is cut, batched or drafted."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from leyden.backends.base import PAGE_TOKENS, AttentionMask, Backend, Batch, Rotary, Segment, StatePart, Tensor
from leyden.backends.gpu.layout import SPAN_TOKENS, blocks_of
from leyden.backends.gpu.tiles import MOST_ROWS_IN_LANES
from leyden.checkpoint.formats import Floats
from leyden.selftest.product_checks import EXACT, REFERENCE
from leyden.selftest.results import expect_close, expect_same
from leyden.selftest.samples import normal

_Op: TypeAlias = Callable[[Backend, list[Tensor], StatePart, Batch], Tensor]
_HALF_PRECISION, _EIGHT_BITS = 1e-2, 1e-1


@dataclass(frozen=True)
class _Recurrence:
    op: _Op
    widths: Sequence[int]  # of its inputs
    state_floats: int


def _check_recurrence(ops: Backend, recurrence: _Recurrence, tokens: int) -> None:
    rng = np.random.default_rng(0)
    x = normal(rng, tokens, sum(recurrence.widths))
    others = normal(rng, 2, x.shape[1])  # another sequence's rows, or wrong drafts

    def stepper(on: Backend) -> Callable[..., Floats]:
        store = on.store(2, [4 * recurrence.state_floats])
        for block in range(2):
            store.write(block, np.full(recurrence.state_floats, np.nan, np.float32).view(np.uint8).data)

        def step(rows: Sequence[Floats], *segments: Segment, accepted: int = 0) -> Floats:
            batch = on.batch(segments)
            inputs = on.split(on.constant(np.concatenate(rows)), *recurrence.widths)
            y = recurrence.op(on, inputs, store.part(0), batch)
            on.commit(batch, [0] * (len(segments) - 1) + [accepted])
            return on.fetch(y)

        return step

    whole = stepper(ops)([x], Segment(tokens, 0, 0, []))
    expect_close("the result", whole, stepper(REFERENCE)([x], Segment(tokens, 0, 0, [])), EXACT)

    step = stepper(ops)
    pieces = [
        step([x[:1]], Segment(1, 0, 1, [])),
        step([others, x[1:3]], Segment(2, 0, 0, []), Segment(2, 1, 1, []))[2:],
        # Of four drafts, two are accepted.
        step([others[:1], x[3:6], others], Segment(1, 2, 0, []), Segment(5, 3, 1, [], tentative=4), accepted=2)[1:4],
        step([x[6:]], Segment(tokens - 6, 6, 1, [])),
    ]
    expect_same("the sequence in pieces and whole", np.concatenate(pieces), whole)


def conv(ops: Backend, channels: int = 37, taps: int = 4) -> None:
    rng = np.random.default_rng(1)
    weights, bias = normal(rng, taps, channels), normal(rng, channels)

    def op(on: Backend, inputs: list[Tensor], state: StatePart, batch: Batch) -> Tensor:
        return on.conv(inputs[1], on.constant(weights), on.constant(bias), state, batch)

    _check_recurrence(ops, _Recurrence(op, [3, channels], (taps - 1) * channels), tokens=25)


def scan(ops: Backend, heads: int = 4, head_dim: int = 10, groups: int = 2, state_size: int = 12) -> None:
    rng = np.random.default_rng(1)
    a, d, dt_bias = -np.exp(normal(rng, heads)), normal(rng, heads), normal(rng, heads) - 2

    def op(on: Backend, inputs: list[Tensor], state: StatePart, batch: Batch) -> Tensor:
        x, b, c, dt = inputs
        return on.scan(x, b, c, dt, on.constant(a), on.constant(d), on.constant(dt_bias), groups, state, batch)

    widths = [heads * head_dim, groups * state_size, groups * state_size, heads]
    _check_recurrence(ops, _Recurrence(op, widths, heads * head_dim * state_size), tokens=9)


def delta(ops: Backend, tiled: bool, heads: int = 4, head_dim: int = 10, key_heads: int = 2, key_dim: int = 12) -> None:
    rng = np.random.default_rng(1)
    a, dt_bias = -np.exp(normal(rng, heads)), normal(rng, heads) - 2

    def op(on: Backend, inputs: list[Tensor], state: StatePart, batch: Batch) -> Tensor:
        q, k, v, dt, beta = inputs
        return on.delta(q, k, v, dt, beta, on.constant(a), on.constant(dt_bias), key_heads, tiled, state, batch)

    widths = [key_heads * key_dim, key_heads * key_dim, heads * head_dim, heads, heads]
    _check_recurrence(ops, _Recurrence(op, widths, heads * head_dim * key_dim), tokens=9)


def previous(ops: Backend, width: int = 37) -> None:
    def op(on: Backend, inputs: list[Tensor], state: StatePart, batch: Batch) -> Tensor:
        return on.previous(inputs[0], state, batch)

    _check_recurrence(ops, _Recurrence(op, [width], width), tokens=9)

    x = normal(np.random.default_rng(0), 3, width)
    state = ops.store(2, [4 * width]).part(0)
    ops.previous(ops.constant(x), state, ops.batch([Segment(3, 0, 1, [])]))
    last = ops.last(state, ops.batch([Segment(1, 0, 0, []), Segment(1, 3, 1, [])]))
    expect_same("the last rows", ops.fetch(last), np.stack([0 * x[2], x[2]]))


def rope(ops: Backend, head_dim: int = 24) -> None:
    x = normal(np.random.default_rng(0), 5, 3 * head_dim)
    segments = [Segment(2, 0, 0, []), Segment(3, 1_000_003, 1, [])]
    cases = ((head_dim // 2, False, 1), (head_dim // 8, False, 1.14), (head_dim // 2, True, 1))
    for pairs, interleaved, magnitude in cases:
        rotary = Rotary(tuple(1e4 ** (-pair / pairs) for pair in range(pairs)), interleaved, magnitude)
        found, expected = (
            on.fetch(on.rope(on.constant(x), rotary, head_dim, on.batch(segments))) for on in (ops, REFERENCE)
        )
        expect_close(f"{pairs} pairs", found, expected, EXACT)


def attention(
    ops: Backend, narrow_kv: bool, heads: int = 6, kv_heads: int = 2, head_dim: int = 20, context: int = SPAN_TOKENS
) -> None:
    """40 tokens that lie across position `context`, where a span ends; and a sequence's first few."""
    rng = np.random.default_rng(0)
    start, count = context - 19, 40
    pages = rng.permutation(blocks_of(start + count, PAGE_TOKENS) + 1).tolist()
    other_page = [pages.pop()]
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    past = normal(rng, start, 2 * kv_heads * head_dim)
    x = normal(rng, count, sum(widths))

    def stepper(on: Backend) -> Callable[..., Floats]:
        page_bytes = on.page_bytes(kv_heads, head_dim)
        store = on.store(len(pages) + 1, [page_bytes])
        for page in range(len(pages) + 1):
            store.write(page, memoryview(b"\xff" * page_bytes))  # NaN in any type
        k, v = on.split(on.constant(past), *widths[1:])
        on.remember(k, v, head_dim, store.part(0), on.batch([Segment(start, 0, 0, pages)]))

        def step(rows: Floats, *segments: Segment, skip: int = 0) -> Floats:
            q, k, v = on.split(on.constant(rows), *widths)
            return on.fetch(on.attention(q, k, v, head_dim, store.part(0), on.batch(segments), AttentionMask(skip)))

        return step

    rows = np.concatenate([x[:3], x])
    together = Segment(3, 0, 1, other_page), Segment(count, start, 0, pages)
    step = stepper(ops)
    # In pieces first, so that what lies beyond each has never been written.
    cuts = [0, 1, 17, 21, count]
    pieces = [step(x[a:b], Segment(b - a, start + a, 0, pages)) for a, b in itertools.pairwise(cuts)]
    first_few = step(x[:3], together[0])
    whole = step(rows, *together)
    tolerance = _EIGHT_BITS if narrow_kv else _HALF_PRECISION
    reference_step = stepper(REFERENCE)
    expected = reference_step(rows, *together)
    expect_close("the first tokens", whole[:3], expected[:3], tolerance)
    expect_close("later tokens", whole[3:], expected[3:], tolerance)
    expect_same("the sequences in pieces and whole", np.concatenate([first_few, *pieces]), whole)
    skipping = (own(x[3:5], Segment(2, 3, 1, other_page), skip=1) for own in (step, reference_step))
    expect_close("tokens that skip the first", next(skipping), next(skipping), tolerance)


def block_attention(
    ops: Backend, mask: AttentionMask, heads: int = 4, kv_heads: int = 2, head_dim: int = 20, context: int = SPAN_TOKENS
) -> None:
    """A drafter's block of 8 rows with sinks, across position `context`: alone, and beside enough rows for one lane."""
    rng = np.random.default_rng(0)
    start, count, company = context - 3, 8, MOST_ROWS_IN_LANES
    ring = mask.window > 0
    ring_pages = blocks_of(mask.window + company, PAGE_TOKENS) if ring else 1
    pages = list(range(blocks_of(start + count, PAGE_TOKENS)))
    other_pages = [len(pages) + page for page in range(blocks_of(company, PAGE_TOKENS))]
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    known = min(start, (ring_pages + 1) * PAGE_TOKENS) if ring else start  # more than a ring holds
    past, x, sinks = (
        normal(rng, known, sum(widths[1:])),
        normal(rng, count + company, sum(widths)),
        3 * normal(rng, heads),
    )

    def attended(on: Backend, *segments: Segment) -> Floats:
        part_bytes = ring_pages * on.page_bytes(kv_heads, head_dim)
        blocks = 2 if ring else len(pages + other_pages)
        store = on.store(blocks, [part_bytes])
        for block in range(blocks):
            store.write(block, memoryview(b"\xff" * part_bytes))  # NaN in any type
        k, v = on.split(on.constant(past), *widths[1:])
        on.remember(k, v, head_dim, store.part(0), on.batch([Segment(known, start - known, 1, pages)]), ring)
        q, k, v = on.split(on.constant(x[: sum(segment.count for segment in segments)]), *widths)
        return on.fetch(on.attention(q, k, v, head_dim, store.part(0), on.batch(segments), mask, on.constant(sinks)))

    both = Segment(count, start, 1, pages), Segment(company, 0, 0, other_pages)
    found = attended(ops, *both)
    expect_close("the result", found, attended(REFERENCE, *both), _HALF_PRECISION)
    expect_same("the block alone and in company", attended(ops, both[0]), found[:count])
