"""What the sampling ops take and give: arrays with one entry for each row of logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from leyden.checkpoint.formats import Floats

Ints: TypeAlias = NDArray[np.int32]
Mask: TypeAlias = NDArray[np.uint8]  # a bit for each token id, lowest first; 1 allows it
Rows: TypeAlias = slice | Sequence[int]
LEAST_LOGPROB = -9999.0  # as vLLM has it: JSON cannot spell minus infinity


@dataclass(frozen=True)
class Ragged:
    """A list of any length for each row, all in one flat array."""

    extents: Ints  # [rows, 2]: where each row's list begins and ends
    items: NDArray[Any]

    @classmethod
    def of(cls, lists: Sequence[NDArray[Any] | None]) -> "Ragged | None":
        """None if no row has a list."""
        present = [items for items in lists if items is not None]
        if not present:
            return None
        lengths = np.array([0 if items is None else len(items) for items in lists], np.int32)
        ends = lengths.cumsum(dtype=np.int32)
        return cls(np.stack([ends - lengths, ends], axis=1), np.concatenate(present))

    def __getitem__(self, row: int) -> NDArray[Any]:
        begin, end = self.extents[row]
        return self.items[begin:end]

    def select(self, rows: Rows) -> Self:
        return type(self)(self.extents[rows], self.items)


# The items of a Ragged that gives some tokens an amount each.
TOKEN_AMOUNT = np.dtype([("id", np.int32), ("amount", np.float32)])


@dataclass(frozen=True)
class SamplingBatch:
    """How each row is sampled. An edit that no row asks for is None."""

    temperature: NDArray[np.float64]  # 0 is greedy
    top_k: Ints  # 0 or -1 for all
    top_p: NDArray[np.float64]
    min_p: NDArray[np.float64]
    repetition_penalty: NDArray[np.float64]
    keys: NDArray[np.uint64]  # of the noise
    bias: Ragged | None = None  # TOKEN_AMOUNT, added
    repeated: Ragged | None = None  # ids, whose logits the repetition penalty divides, or if negative multiplies
    penalties: Ragged | None = None  # TOKEN_AMOUNT, subtracted
    masks: Ragged | None = None  # a Mask, or nothing to allow every token

    def select(self, rows: Rows) -> Self:
        def lists(ragged: Ragged | None) -> Ragged | None:
            return None if ragged is None else ragged.select(rows)

        return type(self)(
            self.temperature[rows],
            self.top_k[rows],
            self.top_p[rows],
            self.min_p[rows],
            self.repetition_penalty[rows],
            self.keys[rows],
            lists(self.bias),
            lists(self.repeated),
            lists(self.penalties),
            lists(self.masks),
        )


@dataclass(frozen=True)
class TopLogprobs:
    chosen: Floats  # [rows]
    top_ids: Ints  # [rows, count], likeliest first
    top_values: Floats
