"""A small step's kernels, kept so that the next step of the same shape needs no Python for its ops.

On many cores that Python would be a large part of a step, and the only one that they cannot share.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leyden.backends.base import Layers, Segment
from leyden.backends.cpu import _kernels
from leyden.backends.host import HostBatch, HostOps
from leyden.checkpoint.formats import Floats, Weight


class CpuBatch(HostBatch):
    def __init__(self, segments: Sequence[Segment], ops: HostOps) -> None:
        super().__init__(segments, ops)
        self.layout = _kernels.Layout([(s.count, s.position, s.slot, s.pages, s.tentative) for s in segments])
        self.shape = [(segment.count, segment.tentative) for segment in segments]


@dataclass(frozen=True)
class RecordedStep:
    layers: Layers
    batch: CpuBatch  # its own, whose layout and rotations the kernels read
    embedded: Sequence[tuple[Weight, Floats]]  # tables, and the rows that were looked up in them
    kernels: _kernels.Recording
    outputs: Sequence[Floats]

    def suits(self, batch: CpuBatch) -> bool:
        return batch.shape == self.batch.shape

    def aim_at(self, tokens: Sequence[int], batch: CpuBatch) -> None:
        """Writes all that differs between steps to where the kernels will read it."""
        self.batch.layout.assign(batch.layout)
        for table, rows in self.embedded:
            rows[:] = table.decode(np.asarray(tokens, np.intp))
        for rotary, (cosines, sines) in self.batch.rotations.items():
            cosines[:], sines[:] = batch.rotation(rotary)
