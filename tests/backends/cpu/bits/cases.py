"""What is pinned of each op: its outputs, and the bytes that it leaves in state.

A case's name starts with its op, and seeds its inputs. Widths leave a short last vector in every tier.
"""

import itertools
from functools import partial

import numpy as np

from leyden.backends.base import AttentionMask, Rotary, Segment
from leyden.backends.cpu import _kernels, backend
from tests.backends.cpu.bits.inputs import Inputs
from tests.backends.cpu.bits.pins import digest

THREADS = 2
STORED_FORMATS = [name for name in _kernels.Format.__members__ if name != "SCALED_BF16"]  # made from BF16 at load


def embed(ops, inputs, form):
    table = inputs.weight(form, 20, 250)
    yield ops.embed(table, [7])
    yield ops.embed(table, range(19, 0, -1))


def linear(ops, inputs, form, exact=True):
    for rows, columns in (7, 203), (2, 2700), (2, 9400):  # the last is several slabs long
        w = inputs.weight(form, rows, columns)
        matrix = ops.matrix(w, exact)
        x = inputs.floats(13, w.decode().shape[1])
        x[1] = np.abs(x[1])
        x[2, :40] = 0
        x[2, 77] = 900
        for count in (1, 3, 13):  # few tokens take weights as they stream, and many from a panel
            yield ops.linear(x[:count], matrix)
        if form == "NVFP4":  # inputs without a sign have a kernel of their own
            yield ops.linear(np.abs(x), matrix)


def scale_rows(ops, inputs):
    w = inputs.weight("BF16", 9, 203)
    w.data[4] = 0
    multipliers = np.empty((1, 9), np.float32)
    ops._cpu.scale_rows(ops.matrix(w, exact=True), multipliers)
    yield multipliers


def shortlist(ops, inputs):
    yield ops.shortlist(inputs.floats(2, 203), inputs.weight("BF16", 30, 203), 8, [29, 17])


def add(ops, inputs):
    x = inputs.floats(3, 37)
    yield ops.add(x, inputs.floats(3, 37))
    yield ops.add(x[:1], inputs.floats(37))


def relu2(ops, inputs):
    x = inputs.floats(3, 37)
    x[0, 0] = 1e-20  # its square is subnormal, and is flushed
    yield ops.relu2(x)


def gate(ops, inputs, op):
    x, gates = inputs.floats(3, 301), inputs.floats(3, 301) * np.float32(5)
    gates[0, :4] = -100, -87.5, 87.5, 100  # where the exponential is cut off
    yield getattr(ops, op)(x, gates)
    if op == "sigmoid_gate":
        yield ops.sigmoid_gate(x, gates[:, 9:10])


def unzip(ops, inputs):
    yield from ops.unzip(inputs.floats(3, 42), 7)


def rms_norm(ops, inputs):
    x, weight = inputs.floats(9, 603), inputs.floats(603)
    x[1] /= np.float32(1024)  # so that epsilon counts
    yield ops.rms_norm(x, weight, 1e-5)
    yield ops.rms_norm(x, weight, 1e-6, groups=3)


def rope(ops, inputs, interleaved):
    """With the tables of cosines and sines, which are computed in Python."""
    frequencies = tuple((1 + n / 7) / (1 << n) for n in range(21))
    for segments in [Segment(1, 5, 0, [0])], [Segment(4, 0, 0, [0]), Segment(3, 100_000, 1, range(1600))]:
        rows = sum(segment.count for segment in segments)
        for head_dim in (42, 51):
            yield ops.rope(
                inputs.floats(rows, 2 * head_dim), Rotary(frequencies, interleaved), head_dim, ops.batch(segments)
            )


def route(ops, inputs, softmax):
    logits, bias = inputs.floats(9, 37), inputs.floats(37) / np.float32(16)
    logits[0] = 0  # without a bias, all tie
    yield from ops.route(logits, bias, 6, True, 2.5, softmax)
    yield from ops.route(logits, np.zeros_like(bias), 3, False, 1.3, softmax)


def moe(ops, inputs, forms, gated):
    shapes = [(96, 32), (32, 96), (96, 32)] if gated else [(96, 32), (32, 96)]
    experts = ops.experts(*([inputs.weight(form, *shape) for form in forms] for shape in shapes))
    x, weights = inputs.floats(14, 32), inputs.uniform(14, 3)
    chosen = np.int32([[1 + row % 3, 0, 1 + (row + 1) % 3] for row in range(14)])  # expert 0 gets enough for a panel
    for count in (1, 14):
        yield ops.moe(x[:count], experts, (chosen[:count], weights[:count]))


def steps(ops, inputs, op, widths, part_bytes, prompt=9):
    """Two prompts side by side, a single row, and drafts of which some are kept."""
    pages = [3, 0, 5, 1, 4]
    schedule = [
        [Segment(prompt, 0, 1, pages), Segment(2, 0, 0, [2])],
        [Segment(1, prompt, 1, pages)],
        [Segment(4, prompt + 1, 1, pages, tentative=3)],
    ]
    state = np.zeros((6, part_bytes), np.uint8)
    for segments in schedule:
        rows = sum(segment.count for segment in segments)
        batch = ops.batch(segments)
        if (y := op(*(inputs.floats(rows, width) for width in widths), state, batch)) is not None:
            yield y
        ops.commit(batch, [min(2, segment.tentative) for segment in segments])
        yield state


def conv(ops, inputs):
    taps, bias = inputs.floats(4, 37), inputs.floats(37)
    return steps(ops, inputs, lambda x, state, batch: ops.conv(x, taps, bias, state, batch), [37], 4 * 3 * 37)


def scan(ops, inputs):
    heads, groups, head_dim, size = 4, 2, 147, 5
    a, d = -np.abs(inputs.floats(heads)), inputs.floats(heads)
    dt_bias = np.float32([-3, 0.3, -1, 20])  # the last is where softplus turns into a line

    def op(x, b, c, dt, state, batch):
        return ops.scan(x, b, c, dt, a, d, dt_bias, groups, state, batch)

    return steps(ops, inputs, op, [heads * head_dim, groups * size, groups * size, heads], 4 * heads * head_dim * size)


def delta(ops, inputs, tiled):
    heads, key_heads, head_dim, size = 4, 2, 83, 19
    a, dt_bias = -np.abs(inputs.floats(heads)), inputs.floats(heads)

    def op(q, k, v, dt, beta, state, batch):
        return ops.delta(q, k, v, dt, beta, a, dt_bias, key_heads, tiled, state, batch)

    widths = [key_heads * size, key_heads * size, heads * head_dim, heads, heads]
    return steps(ops, inputs, op, widths, 4 * heads * head_dim * size)


def previous(ops, inputs):
    return steps(ops, inputs, ops.previous, [5], 4 * 5)


def last(ops, inputs):
    yield ops.last(inputs.floats(2, 5).view(np.uint8), ops.batch([Segment(1, 3, 1, [0]), Segment(1, 0, 0, [1])]))


def remember(ops, inputs, narrow):
    ops = backend.CpuBackend(THREADS, ops.name, narrow)

    def op(k, v, pages, batch):
        k[0, :5] = 1e6, -1e6, 1e-6, 1 + 1 / 2048, 1 + 3 / 2048  # too large for a half, subnormal, and ties
        v[0, :37] = 0
        ops.remember(k, v, 37, pages, batch)

    return steps(ops, inputs, op, [74, 74], ops.page_bytes(2, 37), prompt=62)


def attention(ops, inputs, narrow, skip=0, prompt=270):
    """The prompt reaches into a second span."""
    ops = backend.CpuBackend(THREADS, ops.name, narrow)

    def op(q, k, v, pages, batch):
        y = ops.attention(q, k, v, 19, pages, batch, AttentionMask(skip))
        return np.nan_to_num(y) if skip else y  # a row that is skipped sees nothing

    return steps(ops, inputs, op, [38, 19, 19], ops.page_bytes(1, 19), prompt)


def block_attention(ops, inputs, causal):
    """With sinks, and a window that lies across two spans and the end of its ring."""
    sinks, mask = inputs.floats(2), AttentionMask(window=70, causal=causal)
    ring = np.zeros((1, 2 * ops.page_bytes(1, 19)), np.uint8)
    pages = [0] * 5
    ops.remember(inputs.floats(270, 19), inputs.floats(270, 19), 19, ring, ops.batch([Segment(270, 0, 0, pages)]), True)
    q, k, v = (inputs.floats(8, width) for width in (38, 19, 19))
    return [ops.attention(q, k, v, 19, ring, ops.batch([Segment(8, 270, 0, pages)]), mask, sinks), ring]


def log_softmax(ops, inputs):
    for rows, count in (1, 9001), (24, 603):
        logits = inputs.floats(rows, count) * np.float32(3)
        logits[0, 1::3] = -np.inf
        y = np.empty_like(logits)
        ops._cpu.log_softmax(logits, y)
        yield y


def sample(ops, inputs):
    logits = np.rint(inputs.floats(9001) * np.float32(32)) / np.float32(16)  # with ties
    logits[1::3] = -np.inf
    for temperature, top_k, top_p in itertools.product([0, 0.3, 1.7], [0, 40], [0.53, 1]):
        keys = inputs.bytes(3, 8).view("<u8").ravel().tolist()
        yield np.int64([ops._cpu.sample(logits, temperature, top_k, top_p, key) for key in keys])


CASES = {
    **{f"embed {form}": partial(embed, form=form) for form in STORED_FORMATS},
    **{f"linear {form}": partial(linear, form=form) for form in STORED_FORMATS},
    "linear SCALED_BF16": partial(linear, form="BF16", exact=False),
    "scale_rows": scale_rows,
    "shortlist": shortlist,
    "add": add,
    "relu2": relu2,
    "silu_gate": partial(gate, op="silu_gate"),
    "sigmoid_gate": partial(gate, op="sigmoid_gate"),
    "unzip": unzip,
    "rms_norm": rms_norm,
    "rope in halves": partial(rope, interleaved=False),
    "rope interleaved": partial(rope, interleaved=True),
    "route by sigmoid": partial(route, softmax=False),
    "route by softmax": partial(route, softmax=True),
    "moe with relu2": partial(moe, forms=["NVFP4", "BF16", "FP8", "Q8_0"], gated=False),
    "moe gated": partial(moe, forms=["BF16", "NVFP4", "Q4_0", "F32"], gated=True),
    "conv": conv,
    "scan": scan,
    "delta grouped": partial(delta, tiled=False),
    "delta tiled": partial(delta, tiled=True),
    "previous": previous,
    "last": last,
    "remember in 16 bits": partial(remember, narrow=False),
    "remember in 8 bits": partial(remember, narrow=True),
    "attention in 16 bits": partial(attention, narrow=False),
    "attention in 8 bits": partial(attention, narrow=True),
    "attention with a skip": partial(attention, narrow=False, skip=1, prompt=9),
    "attention in a window": partial(block_attention, causal=True),
    "attention within a block": partial(block_attention, causal=False),
    "log_softmax": log_softmax,
    "sample": sample,
}


def digests(tier):
    ops = backend.CpuBackend(THREADS, tier)
    return {name: digest(case(ops, Inputs(name))) for name, case in CASES.items()}
