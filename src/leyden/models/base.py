"""What every model offers the engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

from leyden.backends.base import Batch, StateStore, Tensor
from leyden.checkpoint.formats import Weight


@dataclass
class StateLayout:
    """The bytes that each layer keeps: in a page for every PAGE_TOKENS tokens, and in a sequence's one slot."""

    page_parts: list[int] = field(default_factory=list)
    slot_parts: list[int] = field(default_factory=list)

    def declare_kv(self, page_bytes: int) -> int:
        self.page_parts.append(page_bytes)
        return len(self.page_parts) - 1

    def declare_recurrent(self, floats: int) -> int:
        return self.declare_in_slot(4 * floats)

    def declare_in_slot(self, size: int) -> int:
        self.slot_parts.append(size)
        return len(self.slot_parts) - 1

    @property
    def page_bytes(self) -> int:
        return sum(self.page_parts)

    @property
    def slot_bytes(self) -> int:
        return sum(self.slot_parts)


@dataclass(frozen=True)
class ModelState:
    pages: StateStore
    slots: StateStore


class DraftModel(Protocol):
    """A small model beside the main one. Its state is in the same layout, and so is cached and saved with it."""

    def remember(self, tokens: Sequence[int], hidden: Tensor, state: ModelState, batch: Batch) -> None:
        """Takes in tokens that the main model has computed, with the rows of that model which it reads."""


class Predictor(DraftModel, Protocol):
    """It reads the rows that the head does. From a token and the row before it, it guesses the token's own."""

    def forward(self, tokens: Sequence[int], before: Tensor | None, state: ModelState, batch: Batch) -> Tensor:
        """For one token a sequence. Without `before`, it goes on from the main model's last row."""

    def logits(self, hidden: Tensor, seen: Iterable[int]) -> Tensor:
        """Tokens that are rare and not among those `seen` may be left out, at minus infinity."""


BlockKind: TypeAlias = Literal["attention", "recurrent", "experts", "dense"]


class Model(Protocol):
    """`forward` is `embed`, every block in turn, and `final_norm`. A step that pauses calls those itself."""

    vocab_size: int
    max_context: int
    layout: StateLayout
    embeddings: Weight
    head_weight: Weight
    block_kinds: Sequence[BlockKind]  # blocks of one kind take about the same time

    def forward(self, tokens: Sequence[int], state: ModelState, batch: Batch) -> Tensor:
        """Advances each sequence's state by its tokens, and gives the hidden rows that the head reads."""

    def embed(self, tokens: Sequence[int]) -> Tensor: ...

    def run_block(self, index: int, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        """The residual stream after that block, from the stream before it."""

    def final_norm(self, x: Tensor) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...

    def load_predictor(self) -> Predictor | None:
        """The checkpoint's multi-token predictor, whose state this adds to the layout."""


def tapped_pass(
    model: Model, taps: Sequence[int], tokens: Sequence[int], state: ModelState, batch: Batch
) -> list[Tensor]:
    """What `forward` gives, and then the residual stream after each of the blocks in `taps`."""
    tapped = {}
    x = model.embed(tokens)
    for index in range(len(model.block_kinds)):
        x = model.run_block(index, x, state, batch)
        if index in taps:
            tapped[index] = x
    return [model.final_norm(x), *(tapped[index] for index in taps)]
