"""How a back end says what a step needs: the model is built over stand-ins, and run on shapes instead of values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from leyden.backends.base import Backend, Batch, Tensor
from leyden.checkpoint.formats import Floats, Weight
from leyden.errors import CheckpointError

MAX_WIDTH = 1 << 22  # no file checks a config here, and layers make some vectors as long as a matrix is wide
_BF16_BYTES = 2


class Workspace(Protocol):
    """The memory that one back end needs to run one model, besides weights and state."""

    def bytes_for(self, step_tokens: int) -> int:
        """The most that is ever held, if no step has more tokens than that."""


@dataclass(frozen=True)
class TracedModel:
    """The parts of a step, in order."""

    forward: Callable[[Sequence[int], Batch], list[Tensor]]  # the hidden rows, and then the outputs of tapped blocks
    # The drafters take those in, and leave only the hidden rows in the list.
    remember: Callable[[Sequence[int], list[Tensor], Batch], None] | None
    head: Callable[[Tensor], Tensor]


class DryRun(Protocol):
    """A back end's twin, which computes and allocates nothing but notes what the real one would hold."""

    @property
    def ops(self) -> Backend:
        """To build a model on. It has only the ops that a model's layers call."""

    def trace(self, model: TracedModel) -> Workspace: ...


class StandInWeights:
    """Has every tensor that it is asked for, in no memory. Matrices are BF16 and of the right shape."""

    def __contains__(self, name: str) -> bool:
        return True

    def floats(self, name: str, *shape: int) -> Floats:
        """Empty, so that preparing it takes no time. No op's output takes its shape from such a tensor."""
        return np.zeros((0, *shape[1:]), np.float32)

    def matrix(self, module: str, rows: int, columns: int) -> Weight:
        if max(rows, columns) > MAX_WIDTH:
            raise CheckpointError(
                f"The config implies the shape {[rows, columns]} for {module}, above the limit of {MAX_WIDTH:,} a side."
            )
        return Weight("BF16", np.broadcast_to(np.uint8(0), (rows, _BF16_BYTES * columns)))

    def experts(self, module: str, projection: str, count: int, rows: int, columns: int) -> Sequence[Weight]:
        """One stands for them all."""
        return [self.matrix(f"{module}.0.{projection}", rows, columns)]


def stand_in_shape(weight: Weight) -> tuple[int, int]:
    """The outputs and inputs of a matrix from `StandInWeights`."""
    rows, row_bytes = weight.data.shape
    return rows, row_bytes // _BF16_BYTES
