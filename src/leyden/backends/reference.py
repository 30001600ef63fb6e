"""Every op in plain float32 NumPy: slow, short and the measure of the kernels."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from leyden.backends.base import CAUSAL, PAGE_TOKENS, AttentionMask, Rotary, Segment
from leyden.backends.host import HostBatch, HostOps
from leyden.checkpoint.formats import Floats, Weight

_Bytes: TypeAlias = NDArray[np.uint8]
_Routing: TypeAlias = tuple[NDArray[np.intp], Floats]
_Experts: TypeAlias = tuple[Sequence[Weight], Sequence[Weight], Sequence[Weight]]
_DECODED_ROWS = 2048  # at a time, so that a large head is never whole in float32


def _recurrent(state: _Bytes, segment: Segment, *shape: int) -> Floats:
    values: Floats = state[segment.slot].view(np.float32).reshape(shape)
    if segment.position == 0:
        values[...] = 0
    return values


def _paged(
    cache: _Bytes, segment: Segment, start: int, columns: int, ring: bool
) -> tuple[Floats, tuple[NDArray[np.intp], ...]]:
    """Keys and values as [page, token, column], and where a segment's positions from `start` on lie in that."""
    page, within = np.divmod(np.arange(start, segment.position + segment.count), PAGE_TOKENS)
    if ring:
        own = cache[segment.slot].view(np.float32).reshape(-1, PAGE_TOKENS, columns)
        return own, (page % len(own), within)
    return cache.view(np.float32).reshape(len(cache), PAGE_TOKENS, columns), (np.asarray(segment.pages)[page], within)


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -x)), np.float32)


def _noise(key: int, count: int) -> NDArray[np.float64]:
    z = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (np.asarray((z ^ z >> np.uint64(31)) >> np.uint64(12), np.float64) + 0.5) * 2.0**-52


class ReferenceBackend(HostOps):
    name = "reference"

    def kernel_seconds(self) -> float:
        return 0.0

    def matrix(self, weight: Weight, exact: bool = False) -> Weight:
        return weight

    def experts(self, ups: Sequence[Weight], downs: Sequence[Weight], gates: Sequence[Weight] = ()) -> _Experts:
        return ups, downs, gates

    def page_bytes(self, kv_heads: int, head_dim: int) -> int:
        return PAGE_TOKENS * 2 * kv_heads * head_dim * 4

    def unzip(self, x: Floats, run: int) -> tuple[Floats, Floats]:
        runs = x.reshape(len(x), -1, 2, run)
        return runs[:, :, 0].reshape(len(x), -1), runs[:, :, 1].reshape(len(x), -1)

    def add(self, x: Floats, y: Floats) -> Floats:
        return x + y

    def linear(self, x: Floats, w: Weight) -> Floats:
        bands = [slice(row, row + _DECODED_ROWS) for row in range(0, len(w.data), _DECODED_ROWS)]
        return np.concatenate([x @ w.decode(band).T for band in bands], axis=1)

    def rms_norm(self, x: Floats, weight: Floats, eps: float, groups: int = 1) -> Floats:
        grouped = x.reshape(len(x), groups, x.shape[1] // groups)
        normal: Floats = grouped / np.sqrt(np.mean(grouped**2, axis=-1, keepdims=True) + eps)
        return normal.reshape(x.shape) * weight

    def relu2(self, x: Floats) -> Floats:
        return np.asarray(np.maximum(x, 0) ** 2, np.float32)

    def silu_gate(self, x: Floats, gate: Floats) -> Floats:
        return x * gate * _sigmoid(gate)

    def sigmoid_gate(self, x: Floats, gate: Floats) -> Floats:
        return x * _sigmoid(gate)

    def route(
        self, logits: Floats, bias: Floats, top_k: int, normalise: bool, scale: float, softmax: bool = False
    ) -> _Routing:
        scores = np.exp(self.log_softmax(logits)) if softmax else _sigmoid(logits)
        chosen = np.argsort(-(scores + bias), axis=1, kind="stable")[:, :top_k]
        weights = np.take_along_axis(scores, chosen, axis=1)
        if normalise:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return chosen, weights * np.float32(scale)

    def moe(self, x: Floats, experts: _Experts, routing: _Routing) -> Floats:
        (chosen, weights), (ups, downs, gates) = routing, experts
        results = np.zeros((*chosen.shape, len(downs[0].data)), np.float32)
        for e in np.unique(chosen):
            rows, picks = np.nonzero(chosen == e)
            up = self.linear(x[rows], ups[e])
            hidden = self.silu_gate(up, self.linear(x[rows], gates[e])) if gates else self.relu2(up)
            results[rows, picks] = self.linear(hidden, downs[e])
        return np.asarray((weights[..., None] * results).sum(axis=1))

    def conv(self, x: Floats, taps: Floats, bias: Floats, state: _Bytes, batch: HostBatch) -> Floats:
        batch.defer(self.conv, [x], taps, bias, state)
        y = np.empty_like(x)
        for segment, rows in batch.spans():
            past = _recurrent(state, segment, len(taps) - 1, x.shape[1])
            inputs = np.concatenate([past, x[rows]])
            y[rows] = bias + sum(tap * inputs[n : n + segment.count] for n, tap in enumerate(taps))
            past[...] = inputs[segment.count - segment.tentative :][: len(past)]
        return y * _sigmoid(y)

    def scan(
        self, x: Floats, b: Floats, c: Floats, dt: Floats, a: Floats, d: Floats, dt_bias: Floats, groups: int,
        state: _Bytes, batch: HostBatch,
    ) -> Floats:  # fmt: skip
        batch.defer(self.scan, [x, b, c, dt], a, d, dt_bias, groups, state)
        count, heads = dt.shape
        xs = x.reshape(count, heads, -1)
        bs, cs = (np.repeat(m.reshape(count, groups, -1), heads // groups, axis=1) for m in (b, c))
        steps = np.logaddexp(0, dt + dt_bias)
        y = d[:, None] * xs
        for segment, rows in batch.spans():
            s = _recurrent(state, segment, heads, xs.shape[2], bs.shape[2])
            for t in range(rows.start, rows.stop):
                s = s.copy() if t == rows.stop - segment.tentative else s
                s *= np.exp(steps[t] * a)[:, None, None]
                s += (steps[t][:, None] * xs[t])[:, :, None] * bs[t][:, None, :]
                y[t] += (s @ cs[t][:, :, None])[:, :, 0]
        return y.reshape(x.shape)

    def delta(
        self, q: Floats, k: Floats, v: Floats, dt: Floats, beta: Floats, a: Floats, dt_bias: Floats, key_heads: int,
        tiled: bool, state: _Bytes, batch: HostBatch,
    ) -> Floats:  # fmt: skip
        batch.defer(self.delta, [q, k, v, dt, beta], a, dt_bias, key_heads, tiled, state)
        count, heads = dt.shape
        own = np.arange(heads) % key_heads if tiled else np.arange(heads) // (heads // key_heads)
        qs, ks = (m.reshape(count, key_heads, 1, -1)[:, own] for m in (q, k))
        qs, ks = (m / np.sqrt((m**2).sum(axis=-1, keepdims=True) + 1e-6) for m in (qs, ks))
        vs, size = v.reshape(count, heads, 1, -1), ks.shape[-1]
        decays, betas = np.exp(np.logaddexp(0, dt + dt_bias) * a)[..., None, None], _sigmoid(beta)[..., None, None]
        y = np.empty_like(vs)
        for segment, rows in batch.spans():
            s = _recurrent(state, segment, heads, size, vs.shape[-1])
            for t in range(rows.start, rows.stop):
                s = s.copy() if t == rows.stop - segment.tentative else s
                s *= decays[t]
                s += ks[t].swapaxes(1, 2) * (betas[t] * (vs[t] - ks[t] @ s))
                y[t] = qs[t] @ s * size**-0.5
        return y.reshape(v.shape)

    def rope(self, x: Floats, rotary: Rotary, head_dim: int, batch: HostBatch) -> Floats:
        cos, sin = (table[:, None, :] for table in batch.rotation(rotary))
        turned, kept = np.split(x.reshape(len(x), -1, head_dim), [2 * cos.shape[2]], axis=2)
        first, second = (turned[..., 0::2], turned[..., 1::2]) if rotary.interleaved else np.split(turned, 2, axis=2)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, kept], axis=2).reshape(x.shape)

    def remember(
        self, k: Floats, v: Floats, head_dim: int, cache: _Bytes, batch: HostBatch, ring: bool = False
    ) -> None:
        for segment, rows in batch.spans():
            stored, places = _paged(cache, segment, segment.position, 2 * k.shape[1], ring)
            stored[places] = np.concatenate([k[rows], v[rows]], axis=1)  # where places repeat, the last stays

    def attention(
        self, q: Floats, k: Floats, v: Floats, head_dim: int, cache: _Bytes, batch: HostBatch,
        mask: AttentionMask = CAUSAL, sinks: Floats | None = None,
    ) -> Floats:  # fmt: skip
        ring = mask.window > 0
        self.remember(k, v, head_dim, cache, batch, ring)
        kv_heads, y = k.shape[1] // head_dim, np.empty_like(q)
        for segment, rows in batch.spans():
            end = segment.position + segment.count
            window = mask.window or end
            start = max(mask.skip, segment.position + 1 - window)
            stored, places = _paged(cache, segment, start, 2 * k.shape[1], ring)
            distances = np.arange(segment.position, end)[:, None] - np.arange(start, end)
            seen = (distances < window) & ((distances >= 0) | (not mask.causal))

            kv = stored[places].reshape(-1, 2, kv_heads, head_dim)
            keys, values = kv.transpose(1, 2, 0, 3)[:, :, None]  # [kv head, 1, position, dim]
            queries = q[rows].reshape(segment.count, kv_heads, -1, head_dim).transpose(1, 2, 0, 3)
            scores = np.where(seen, queries @ keys.swapaxes(2, 3) * head_dim**-0.5, -np.inf)
            if sinks is not None:
                of_sinks = np.broadcast_to(sinks.reshape(kv_heads, -1, 1, 1), (*scores.shape[:3], 1))
                scores = np.concatenate([scores, of_sinks], axis=3)
            weights = np.exp(self.log_softmax(scores))[..., : end - start]
            y[rows] = (weights @ values).transpose(2, 0, 1, 3).reshape(segment.count, -1)
        return y

    def log_softmax(self, logits: Floats) -> Floats:
        shifted = logits - logits.max(axis=-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))

    def draw(self, logits: Floats, temperature: float, top_k: int, top_p: float, key: int) -> int:
        scores = np.where(np.isnan(logits), -np.inf, logits).astype(np.float64)
        if not np.isfinite(scores.max()):
            return -1
        if temperature == 0:
            return int(scores.argmax())
        weights = np.exp((scores - scores.max()) / temperature)
        ranked = np.sort(weights)[::-1]
        if 0 < top_k < len(ranked):
            ranked = ranked[ranked >= ranked[top_k - 1]]
        if top_p < 1:
            ranked = ranked[: np.searchsorted(np.cumsum(ranked), top_p * ranked.sum()) + 1]
        weights[weights < ranked[-1]] = 0
        return int(np.argmax(weights / -np.log1p(-_noise(key, len(weights)))))
