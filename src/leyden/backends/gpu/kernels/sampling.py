"""From logits to tokens and logprobs. Nothing is sorted: each question is one pass over a row."""

import triton
import triton.language as tl

from leyden.backends import sampling
from leyden.backends.gpu import layout
from leyden.backends.gpu.kernels.common import INFINITY, kernel, log1p, row_of

_INVERSE_TEMPERATURE = tl.constexpr(layout.INVERSE_TEMPERATURE)
_MIN_P_GAP = tl.constexpr(layout.MIN_P_GAP)
_TOP_P = tl.constexpr(layout.TOP_P)
_TOP_K = tl.constexpr(layout.TOP_K)
_KEY_LOW = tl.constexpr(layout.KEY_LOW)
_KEY_HIGH = tl.constexpr(layout.KEY_HIGH)
_SETTING_FIELDS = tl.constexpr(layout.SETTING_FIELDS)
_LEAST_LOGPROB = tl.constexpr(sampling.LEAST_LOGPROB)
_NO_ID = tl.constexpr(2**31 - 1)


@kernel
def edit(
    logits: tl.tensor, stride: tl.int32, extents: tl.tensor, items: tl.tensor, factors: tl.tensor,
    edited: tl.tensor, edited_stride: tl.int32, EDIT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Changes some tokens in a copy of the logits, so that an id may be listed twice. The grid is (rows)."""
    row = tl.program_id(0)
    end = tl.load(extents + 2 * row + 1)
    for first in range(tl.load(extents + 2 * row), end, BLOCK):
        item = first + tl.arange(0, BLOCK)
        token = tl.load(items + (item if EDIT == "repeated" else 2 * item), item < end, 0)
        values = tl.load(row_of(logits, row, stride) + token)
        if EDIT == "repeated":
            penalty = tl.load(factors + row)
            values = tl.where(values > 0, tl.div_rn(values, penalty), values * penalty)
        else:
            amount = tl.load(items + 2 * item + 1, item < end, 0).to(tl.float32, bitcast=True)
            values += amount if EDIT == "bias" else -amount
        tl.store(row_of(edited, row, edited_stride) + token, values, item < end)


@kernel
def mask(
    logits: tl.tensor, stride: tl.int32, extents: tl.tensor, masks: tl.tensor,
    edited: tl.tensor, edited_stride: tl.int32, vocabulary: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows, tokens)."""
    row = tl.program_id(0)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    begin = tl.load(extents + 2 * row)
    end = tl.load(extents + 2 * row + 1)
    byte = tl.load(masks + begin + token // 8, begin + token // 8 < end, 0).to(tl.int32)
    allowed = (begin == end) | ((byte >> (token % 8)) & 1 != 0)
    values = tl.load(row_of(logits, row, stride) + token, allowed & (token < vocabulary), -INFINITY)
    tl.store(row_of(edited, row, edited_stride) + token, values, token < vocabulary)


@triton.jit
def _block(row: tl.tensor, first: tl.tensor, vocabulary: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Ids and their logits, with NaN as minus infinity."""
    token = first + tl.arange(0, BLOCK)
    values = tl.load(row + token, token < vocabulary, -INFINITY)
    return token, tl.where(values > -INFINITY, values, -INFINITY)


@triton.jit
def _keep_better(
    best: tl.tensor, best_id: tl.tensor, scores: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    better = scores > best
    return tl.where(better, scores, best), tl.where(better, token, best_id)


@triton.jit
def _first_of_the_best(best: tl.tensor, best_id: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, best_id, _NO_ID))


@triton.jit
def _extremes(row: tl.tensor, vocabulary: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The top logit, its id, and the least that is finite."""
    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    best_id = tl.zeros((BLOCK,), tl.int32)
    least = tl.full((BLOCK,), INFINITY, tl.float32)
    for first in range(0, vocabulary, BLOCK):
        token, values = _block(row, first, vocabulary, BLOCK)
        best, best_id = _keep_better(best, best_id, values, token)
        least = tl.minimum(least, tl.where(values > -INFINITY, values, INFINITY))
    top, top_id = _first_of_the_best(best, best_id)
    return top, top_id, tl.min(least)


@triton.jit
def _kth_largest(
    row: tl.tensor, vocabulary: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """By halving. Each pass moves an end to an actual logit, so that few are needed."""
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, high)
        reached = tl.zeros((BLOCK,), tl.int32)
        above = tl.full((BLOCK,), INFINITY, tl.float32)
        below = tl.full((BLOCK,), -INFINITY, tl.float32)
        for first in range(0, vocabulary, BLOCK):
            _, values = _block(row, first, vocabulary, BLOCK)
            reached += (values >= middle).to(tl.int32)
            above = tl.minimum(above, tl.where(values >= middle, values, INFINITY))
            below = tl.maximum(below, tl.where(values < middle, values, -INFINITY))
        enough = tl.sum(reached) >= k
        low = tl.where(enough, tl.min(above), low)
        high = tl.where(enough, high, tl.max(below))
    return low


@triton.jit
def _waiting_time(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """-log(1 - u), for the u that SplitMix64 gives a token."""
    z = key + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    bits = ((z ^ (z >> 31)) >> 12).to(tl.int64)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-52
    rest = ((2**52 - 1 - bits).to(tl.float32) + 0.5) * 2.0**-52  # 1 - u would round to 0
    return -tl.where(u < 0.5, log1p(-u), tl.log(rest))


@triton.jit
def _race(
    row: tl.tensor, vocabulary: tl.tensor, top: tl.tensor, sharpness: tl.tensor, key: tl.tensor,
    floor: tl.tensor, bar: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The winner among the logits from `floor` on that are above `bar`."""
    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    best_id = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, vocabulary, BLOCK):
        token, values = _block(row, first, vocabulary, BLOCK)
        scores = (values - top) * sharpness - tl.log(_waiting_time(key, token))
        scores = tl.where((values >= floor) & (values > bar), scores, -INFINITY)
        best, best_id = _keep_better(best, best_id, scores, token)
    _, winner = _first_of_the_best(best, best_id)
    return winner


@triton.jit
def _masses(
    row: tl.tensor, vocabulary: tl.tensor, top: tl.tensor, sharpness: tl.tensor, floor: tl.tensor, bar: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Of the logits from `floor` on, and of those above `bar`."""
    whole = tl.zeros((BLOCK,), tl.float32)
    upper = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, vocabulary, BLOCK):
        _, values = _block(row, first, vocabulary, BLOCK)
        weights = tl.exp((values - top) * sharpness)
        whole += tl.where(values >= floor, weights, 0.0)
        upper += tl.where(values > bar, weights, 0.0)
    return tl.sum(whole), tl.sum(upper)


@kernel
def draw(
    logits: tl.tensor, stride: tl.int32, settings: tl.tensor, drawn: tl.tensor, vocabulary: tl.int32,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows). A winner outside top-p's nucleus becomes the bar for another race with the same noise."""
    row = row_of(logits, tl.program_id(0), stride)
    own = settings + tl.program_id(0) * _SETTING_FIELDS
    sharpness = tl.load(own + _INVERSE_TEMPERATURE).to(tl.float32, bitcast=True)
    top, winner, least = _extremes(row, vocabulary, BLOCK)
    finite = tl.abs(top) < INFINITY
    if finite & (sharpness > 0):
        floor = top + tl.load(own + _MIN_P_GAP).to(tl.float32, bitcast=True)
        top_k = tl.load(own + _TOP_K).to(tl.int32, bitcast=True)
        if (top_k > 0) & (top_k < vocabulary):
            floor = tl.maximum(floor, _kth_largest(row, vocabulary, top_k, least, top, BLOCK))
        top_p = tl.load(own + _TOP_P).to(tl.float32, bitcast=True)
        key = (tl.load(own + _KEY_HIGH).to(tl.uint64) << 32) | tl.load(own + _KEY_LOW).to(tl.uint64)

        bar = -INFINITY
        while bar < top:
            winner = _race(row, vocabulary, top, sharpness, key, floor, bar, BLOCK)
            bar = tl.where(top_p < 1, tl.load(row + winner), top)
            if bar < top:
                whole, likelier = _masses(row, vocabulary, top, sharpness, floor, bar, BLOCK)
                bar = tl.where(likelier < top_p * whole, top, bar)
    tl.store(drawn + tl.program_id(0), tl.where(finite, winner, -1))


@triton.jit
def _logprob(values: tl.tensor, top: tl.tensor, log_mass: tl.tensor) -> tl.tensor:
    logprob = (values - top) - log_mass
    return tl.where(logprob > _LEAST_LOGPROB, logprob, _LEAST_LOGPROB)


@kernel
def logprobs(
    logits: tl.tensor, stride: tl.int32, tokens: tl.tensor, found: tl.tensor, count: tl.int32, vocabulary: tl.int32,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows). A row of `found` is pairs of an id and a logprob: its token's, and then the likeliest."""
    row = row_of(logits, tl.program_id(0), stride)
    own = found + tl.program_id(0) * 2 * (1 + count)
    top, _top_id, _least = _extremes(row, vocabulary, BLOCK)
    mass, _upper = _masses(row, vocabulary, top, 1.0, -INFINITY, INFINITY, BLOCK)
    log_mass = tl.log(mass)
    chosen = tl.load(tokens + tl.program_id(0))
    tl.store(own, chosen)
    tl.store(own + 1, _logprob(tl.load(row + chosen), top, log_mass).to(tl.int32, bitcast=True))

    last = INFINITY
    last_id = 0
    for place in range(1, 1 + count):
        best = tl.full((BLOCK,), -INFINITY, tl.float32)
        best_id = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, vocabulary, BLOCK):
            token, values = _block(row, first, vocabulary, BLOCK)
            values = _logprob(values, top, log_mass)
            later = (token < vocabulary) & ((values < last) | ((values == last) & (token > last_id)))
            best, best_id = _keep_better(best, best_id, tl.where(later, values, -INFINITY), token)
        last, last_id = _first_of_the_best(best, best_id)
        tl.store(own + 2 * place, last_id)
        tl.store(own + 2 * place + 1, last.to(tl.int32, bitcast=True))
