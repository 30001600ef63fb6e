"""Launching rotary positions and attention."""

from dataclasses import dataclass

from leyden.backends.base import PAGE_TOKENS, AttentionMask, Rotary
from leyden.backends.gpu import tiles
from leyden.backends.gpu.batch import Tables
from leyden.backends.gpu.devices.base import Pointer
from leyden.backends.gpu.layout import MOST_SPANS, QUERY_ROWS, blocks_of, power_of_two
from leyden.backends.gpu.store import StatePart
from leyden.backends.gpu.stream import Rows, Stream
from leyden.errors import DeviceError

_LEAST_DOT = 16  # along any side of a product
_MOST_HEAD_DIM = 256
_SCALE_BYTES = 4


def rope(stream: Stream, x: Rows, rotary: Rotary, frequencies: Rows, head_dim: int, tables: Tables) -> Rows:
    y = stream.rows(x.count, x.width)
    block = power_of_two(head_dim)
    stream.launch(
        "attention.rope", (x.count,), *x.arguments, frequencies.pointer, tables.segments, tables.row_segments,
        *y.arguments, x.width // head_dim, float(rotary.magnitude),
        HEAD_DIM=head_dim, PAIRS=frequencies.width, INTERLEAVED=rotary.interleaved, BLOCK=block,
        warps=tiles.warps_for(block, a_thread=1),
    )  # fmt: skip
    return y


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values: a part of the pages, or as a `ring` a part of the slots."""

    part: StatePart
    kv_heads: int
    head_dim: int
    ring: bool

    def table(self, tables: Tables) -> Pointer:
        return tables.slots(self.part) if self.ring else tables.pages(self.part)


class PagedAttention:
    def __init__(self, stream: Stream, narrow_kv: bool) -> None:
        self._stream = stream
        self._dtype = "int8" if narrow_kv else "float16"

    def page_bytes(self, kv_heads: int, head_dim: int) -> int:
        if head_dim > _MOST_HEAD_DIM:
            raise DeviceError(f"a GPU runs attention heads of up to {_MOST_HEAD_DIM} values, not {head_dim}")
        vector_bytes = head_dim + _SCALE_BYTES if self._dtype == "int8" else 2 * head_dim
        return 2 * kv_heads * PAGE_TOKENS * vector_bytes

    def _ring_pages(self, cache: Cache) -> int:
        """0 if it is no ring."""
        return cache.part.frames("uint8").width // self.page_bytes(cache.kv_heads, cache.head_dim) if cache.ring else 0

    def remember(self, k: Rows, v: Rows, cache: Cache, tables: Tables) -> None:
        sheets = 2 * cache.kv_heads
        sheets_block = tiles.columns_block(self._stream.target, sheets, on_a_gpu=4)
        self._stream.launch(
            "attention.remember", (k.count, blocks_of(sheets, sheets_block)), *k.arguments, *v.arguments,
            *cache.part.frames(self._dtype).arguments, cache.table(tables), tables.segments, tables.row_segments,
            SHEETS=sheets, HEAD_DIM=cache.head_dim, RING=self._ring_pages(cache), SHEETS_BLOCK=sheets_block,
            BLOCK=power_of_two(cache.head_dim),
        )  # fmt: skip

    def attend(
        self, q: Rows, cache: Cache, tables: Tables, mask: AttentionMask, sinks: Rows | None
    ) -> tuple[Rows, Rows]:
        """In float32 and in bfloat16."""
        stream = self._stream
        kv_heads, head_dim = cache.kv_heads, cache.head_dim
        heads = q.width // head_dim
        group = heads // kv_heads
        if group > QUERY_ROWS:
            raise DeviceError(f"a GPU runs up to {QUERY_ROWS} attention heads for each KV head, not {group}")
        y = stream.rows(q.count, q.width)
        rounded = stream.rows(q.count, q.width, "bfloat16")

        lanes = tiles.attention_lanes(stream.target, q.count)
        spans = q.count * heads * MOST_SPANS if lanes > 1 else 0
        span_sums = stream.allocate(2 * spans, "float32")
        span_totals = stream.allocate(head_dim * spans, "float32")
        key_block = max(power_of_two(head_dim), _LEAST_DOT)
        tile = tiles.attention_tile(stream.target, key_block, bool(mask.window))
        result = (sinks or y).pointer, y.pointer, rounded.pointer, y.stride  # without sinks, theirs is never read
        stream.launch(
            "attention.attend", (q.count, kv_heads * blocks_of(head_dim, tile.values), lanes),
            *q.arguments, *cache.part.frames(self._dtype).arguments, cache.table(tables), tables.segments,
            tables.row_segments, mask.skip, span_sums, span_totals, lanes, *result,
            HEADS=heads, GROUP=group, HEAD_DIM=head_dim, RING=self._ring_pages(cache), WINDOW=mask.window,
            CAUSAL=mask.causal, SINKS=sinks is not None, GROUP_BLOCK=power_of_two(group), KEY_BLOCK=key_block,
            VALUE_BLOCK=tile.values, KEYS=tile.keys, warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
        if lanes > 1:
            heads_block = tiles.columns_block(stream.target, heads, on_a_gpu=1)
            stream.launch(
                "attention.merge", (q.count, blocks_of(heads, heads_block)), span_sums, span_totals,
                tables.segments, tables.row_segments, *result, HEADS=heads, HEAD_DIM=head_dim, CAUSAL=mask.causal,
                SINKS=sinks is not None, HEADS_BLOCK=heads_block, BLOCK=key_block, warps=1,
            )  # fmt: skip
        return y, rounded
