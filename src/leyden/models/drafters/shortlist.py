"""The tokens that a drafter may guess. A whole head would cost it about as much as its layers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from leyden.backends.base import Backend, Tensor
from leyden.checkpoint.formats import Weight

COMMON_TOKENS = 32768  # ids are in order of merging, so these make up nearly all of a text
_SMALL_HEAD_BYTES = 64 << 20  # below this, a shortlist would save next to nothing


@dataclass(frozen=True)
class Shortlist:
    common: int  # so many of the first ids
    rare: Sequence[int]

    @classmethod
    def of(cls, head: Weight, seen: Iterable[int]) -> Self:
        vocabulary = len(head.data)
        common = vocabulary if head.data.nbytes < _SMALL_HEAD_BYTES else min(vocabulary, COMMON_TOKENS)
        return cls(common, [token for token in seen if token >= common])

    def logits(self, ops: Backend, x: Tensor, head: Weight) -> Tensor:
        """Those of other tokens are minus infinity."""
        return ops.shortlist(x, head, self.common, self.rare)
