"""Launching the ops that keep a state in a sequence's slot. Each takes its settings, and then a step's rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leyden.backends.gpu import rowwise, tiles
from leyden.backends.gpu.batch import Batch, Tables
from leyden.backends.gpu.layout import COUNT, FIRST_ROW, KEPT, POSITION, blocks_of, power_of_two
from leyden.backends.gpu.store import StatePart
from leyden.backends.gpu.stream import Addresses, Rows, Stream

_CONV_TOKENS = 16
_CONV_CHANNELS = 512
# Few enough for one warp, which then needs no barrier between tokens; and it makes for many programs.
_STATE_COLUMNS = 8
_STATE_VALUES_A_THREAD = 32


@dataclass(frozen=True)
class Conv:
    stream: Stream
    state: StatePart
    taps: Rows
    bias: Rows

    def __call__(self, inputs: Sequence[Rows], tables: Tables) -> Rows:
        (x,) = inputs
        y = self.stream.rows(x.count, x.width)
        block = tiles.columns_block(self.stream.target, x.width, _CONV_CHANNELS)
        self.stream.launch(
            "recurrent.conv", (x.count, blocks_of(x.width, block)), *x.arguments, *self.taps.arguments,
            self.bias.pointer, *self.state.frames().arguments, tables.slots(self.state), tables.segments,
            tables.row_segments, *y.arguments, x.width,
            TAPS=self.taps.count, TOKENS=max(_CONV_TOKENS, self.taps.count - 1), BLOCK=block,
            warps=tiles.warps_for(block, a_thread=2),
        )  # fmt: skip
        return y


@dataclass(frozen=True)
class Scan:
    stream: Stream
    state: StatePart
    a: Rows
    d: Rows
    dt_bias: Rows
    groups: int

    def __call__(self, inputs: Sequence[Rows], tables: Tables) -> Rows:
        x, b, c, dt = inputs
        y = self.stream.rows(x.count, x.width)
        heads = dt.width
        head_dim, state_size = x.width // heads, b.width // self.groups
        block = tiles.columns_block(self.stream.target, head_dim, _STATE_COLUMNS)
        self.stream.launch(
            "recurrent.scan", (heads, blocks_of(head_dim, block), tables.segment_count),
            *x.arguments, *b.arguments, *c.arguments, *dt.arguments,
            self.a.pointer, self.d.pointer, self.dt_bias.pointer,
            *self.state.frames().arguments, tables.slots(self.state), tables.segments, *y.arguments,
            HEAD_DIM=head_dim, STATE_SIZE=state_size, GROUP_HEADS=heads // self.groups,
            STATE_BLOCK=power_of_two(state_size), BLOCK=block,
            warps=tiles.warps_for(block * power_of_two(state_size), _STATE_VALUES_A_THREAD),
        )  # fmt: skip
        return y


@dataclass(frozen=True)
class Delta:
    stream: Stream
    state: StatePart
    a: Rows
    dt_bias: Rows
    key_heads: int
    tiled: bool

    def __call__(self, inputs: Sequence[Rows], tables: Tables) -> Rows:
        q, k, v, dt, beta = inputs
        y = self.stream.rows(v.count, v.width)
        heads = dt.width
        head_dim, key_dim = v.width // heads, k.width // self.key_heads
        block = tiles.columns_block(self.stream.target, head_dim, _STATE_COLUMNS)
        self.stream.launch(
            "recurrent.delta", (heads, blocks_of(head_dim, block), tables.segment_count),
            *q.arguments, *k.arguments, *v.arguments, *dt.arguments, *beta.arguments,
            self.a.pointer, self.dt_bias.pointer,
            *self.state.frames().arguments, tables.slots(self.state), tables.segments, *y.arguments,
            HEAD_DIM=head_dim, KEY_DIM=key_dim, KEY_HEADS=self.key_heads, TILED=self.tiled,
            KEY_BLOCK=power_of_two(key_dim), BLOCK=block,
            warps=tiles.warps_for(block * power_of_two(key_dim), _STATE_VALUES_A_THREAD),
        )  # fmt: skip
        return y


@dataclass(frozen=True)
class Previous:
    """Never part of a graph: the host works out the addresses."""

    stream: Stream
    state: StatePart

    def __call__(self, inputs: Sequence[Rows], tables: Tables) -> Rows:
        assert isinstance(tables, Batch)
        (x,) = inputs
        y = self.stream.rows(x.count, x.width)
        table = tables.arrays.table
        buffers = [rows.pointer.buffer for rows in (x, y, self.state.frames())]
        held = self._held(tables)

        sources = np.roll(x.addresses(), 1)
        present = table[:, COUNT] > 0
        sources[table[present, FIRST_ROW]] = np.where(table[:, POSITION] == 0, rowwise.ZEROS, held)[present]
        rowwise.copy_rows(self.stream, sources, y.addresses(), x.width, buffers)

        advanced = table[:, KEPT] > 0
        last_kept = (table[:, FIRST_ROW] + table[:, KEPT] - 1)[advanced]
        rowwise.copy_rows(self.stream, x.addresses(last_kept), held[advanced], x.width, buffers)
        return y

    def last(self, batch: Batch) -> Rows:
        frames = self.state.frames()
        y = self.stream.rows(batch.segment_count, frames.width)
        sources = np.where(batch.arrays.table[:, POSITION] == 0, rowwise.ZEROS, self._held(batch))
        rowwise.copy_rows(self.stream, sources, y.addresses(), y.width, [frames.pointer.buffer, y.pointer.buffer])
        return y

    def _held(self, batch: Batch) -> Addresses:
        """Of each segment's row in the state."""
        return self.state.frames().addresses(self.state.store.frames_of(batch.arrays.slot_blocks))
