"""The convolution and the recurrences, token by token, so that a sequence can be cut anywhere.

`slots` names two frames for each segment: the one that its state is read from, and the one that it is written to.
"""

import triton
import triton.language as tl

from leyden.backends.gpu.kernels.common import kernel, load_segment, row_of, sigmoid, silu, softplus

_TOKENS_IN_FLIGHT = tl.constexpr(4)  # whose inputs are being loaded, since each token's work is shorter than a load


@triton.jit
def _frames(state: tl.tensor, stride: tl.tensor, slots: tl.tensor, segment: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return row_of(state, tl.load(slots + 2 * segment), stride), row_of(state, tl.load(slots + 2 * segment + 1), stride)


@triton.jit
def _conv_input(
    first_row: tl.tensor, x_stride: tl.tensor, past: tl.tensor, token: tl.tensor, position: tl.tensor,
    inside: tl.tensor, channels: tl.tensor, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of one of a segment's tokens. A negative one lies in the state."""
    at = tl.where(token < 0, past + (token + TAPS - 1) * channels, row_of(first_row, token, x_stride))
    return tl.load(at, inside & ((token >= 0) | (position > 0)), 0.0)


@kernel
def conv(
    x: tl.tensor, x_stride: tl.int32, taps: tl.tensor, taps_stride: tl.int32, bias: tl.tensor,
    state: tl.tensor, state_stride: tl.int32, slots: tl.tensor, segments: tl.tensor, row_segments: tl.tensor,
    y: tl.tensor, y_stride: tl.int32, channels: tl.int32,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows, channels). Every TOKENS-th row of a segment computes that many, and the others nothing.

    TOKENS is at least TAPS - 1, so the program that writes a state is the only one that reads it.
    """
    segment = tl.load(row_segments + tl.program_id(0))
    if segment < 0:
        return
    first, count, position, kept = load_segment(segments, segment)
    start = tl.program_id(0) - first
    if start % TOKENS != 0:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < channels
    before, after = _frames(state, state_stride, slots, segment)
    first_row = row_of(x, first, x_stride) + channel
    past = before + channel

    for token in range(start, tl.minimum(start + TOKENS, count)):
        total = tl.load(bias + channel, inside)
        for tap in tl.static_range(TAPS):
            value = _conv_input(first_row, x_stride, past, token + tap - (TAPS - 1), position, inside, channels, TAPS)
            total = tl.fma(tl.load(taps + tap * taps_stride + channel, inside), value, total)
        tl.store(row_of(y, first + token, y_stride) + channel, silu(total), inside)

    if (start == 0) & (kept > 0):
        for age in tl.static_range(TAPS - 1):  # oldest first, so that each is read before it is overwritten
            value = _conv_input(first_row, x_stride, past, kept + age - (TAPS - 1), position, inside, channels, TAPS)
            tl.debug_barrier()
            tl.store(after + age * channels + channel, value, inside)


@triton.jit
def _state_tile(
    head: tl.tensor, LINES: tl.constexpr, HEAD_DIM: tl.constexpr, LINES_BLOCK: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask of this program's columns of a head's [LINES, HEAD_DIM]. They lie together in the state."""
    first_column = tl.program_id(1) * BLOCK
    width = BLOCK if HEAD_DIM % BLOCK == 0 else tl.minimum(BLOCK, HEAD_DIM - first_column)
    line = tl.arange(0, LINES_BLOCK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    return (head * HEAD_DIM + first_column) * LINES + line * width + column, (line < LINES) & (column < width)


@kernel
def scan(
    x: tl.tensor, x_stride: tl.int32, b: tl.tensor, b_stride: tl.int32, c: tl.tensor, c_stride: tl.int32,
    dt: tl.tensor, dt_stride: tl.int32, a: tl.tensor, d: tl.tensor, dt_bias: tl.tensor,
    state: tl.tensor, state_stride: tl.int32, slots: tl.tensor, segments: tl.tensor, y: tl.tensor, y_stride: tl.int32,
    HEAD_DIM: tl.constexpr, STATE_SIZE: tl.constexpr, GROUP_HEADS: tl.constexpr,
    STATE_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Mamba-2. The grid is (heads, columns of a head, segments)."""
    head = tl.program_id(0)
    first, count, position, kept = load_segment(segments, tl.program_id(2))
    if count == 0:
        return
    before, after = _frames(state, state_stride, slots, tl.program_id(2))
    offsets, inside = _state_tile(head, STATE_SIZE, HEAD_DIM, STATE_BLOCK, BLOCK)
    s = tl.load(before + offsets, inside & (position > 0), 0.0)

    own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    column = head * HEAD_DIM + own
    line = tl.arange(0, STATE_BLOCK)[:, None]
    group_line = head // GROUP_HEADS * STATE_SIZE + line
    rate = tl.load(a + head)
    skip = tl.load(d + head)
    bias = tl.load(dt_bias + head)
    for row in tl.range(first, first + count, num_stages=_TOKENS_IN_FLIGHT):
        xs = tl.load(row_of(x, row, x_stride) + column, own < HEAD_DIM, 0.0)
        bs = tl.load(row_of(b, row, b_stride) + group_line, line < STATE_SIZE, 0.0)
        cs = tl.load(row_of(c, row, c_stride) + group_line, line < STATE_SIZE, 0.0)
        step = softplus(tl.load(row_of(dt, row, dt_stride) + head + tl.zeros((1, 1), tl.int32)) + bias)
        s = tl.fma(s, tl.broadcast_to(tl.exp(step * rate), s.shape), bs * (step * xs))
        tl.store(row_of(y, row, y_stride) + column, tl.sum(s * cs, 0, keep_dims=True) + skip * xs, own < HEAD_DIM)
        if row + 1 == first + kept:
            tl.store(after + offsets, s, inside)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0, keep_dims=True) + 1e-6)


@kernel
def delta(
    q: tl.tensor, q_stride: tl.int32, k: tl.tensor, k_stride: tl.int32, v: tl.tensor, v_stride: tl.int32,
    dt: tl.tensor, dt_stride: tl.int32, beta: tl.tensor, beta_stride: tl.int32, a: tl.tensor, dt_bias: tl.tensor,
    state: tl.tensor, state_stride: tl.int32, slots: tl.tensor, segments: tl.tensor, y: tl.tensor, y_stride: tl.int32,
    HEAD_DIM: tl.constexpr, KEY_DIM: tl.constexpr, KEY_HEADS: tl.constexpr, TILED: tl.constexpr,
    KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The gated delta rule. The grid is (heads, columns of a head, segments)."""
    head = tl.program_id(0)
    first, count, position, kept = load_segment(segments, tl.program_id(2))
    if count == 0:
        return
    before, after = _frames(state, state_stride, slots, tl.program_id(2))
    offsets, inside = _state_tile(head, KEY_DIM, HEAD_DIM, KEY_BLOCK, BLOCK)
    s = tl.load(before + offsets, inside & (position > 0), 0.0)

    own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    column = head * HEAD_DIM + own
    line = tl.arange(0, KEY_BLOCK)[:, None]
    key_head = head % KEY_HEADS if TILED else head // (tl.num_programs(0) // KEY_HEADS)
    key_line = key_head * KEY_DIM + line
    one = head + tl.zeros((1, 1), tl.int32)
    rate = tl.load(a + head)
    bias = tl.load(dt_bias + head)
    for row in tl.range(first, first + count, num_stages=_TOKENS_IN_FLIGHT):
        qs = _unit(tl.load(row_of(q, row, q_stride) + key_line, line < KEY_DIM, 0.0))
        ks = _unit(tl.load(row_of(k, row, k_stride) + key_line, line < KEY_DIM, 0.0))
        vs = tl.load(row_of(v, row, v_stride) + column, own < HEAD_DIM, 0.0)
        s *= tl.exp(softplus(tl.load(row_of(dt, row, dt_stride) + one) + bias) * rate)
        change = sigmoid(tl.load(row_of(beta, row, beta_stride) + one)) * (vs - tl.sum(s * ks, 0, keep_dims=True))
        s = tl.fma(tl.broadcast_to(ks, s.shape), tl.broadcast_to(change, s.shape), s)
        tl.store(row_of(y, row, y_stride) + column, tl.sum(s * qs, 0, keep_dims=True) * KEY_DIM**-0.5, own < HEAD_DIM)
        if row + 1 == first + kept:
            tl.store(after + offsets, s, inside)
