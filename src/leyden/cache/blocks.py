"""Reference-counted blocks of state, under one budget of bytes. Only numbers are handled here, never content."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

DISCARD = -1  # as the target of a move: the block's memory goes back to the system


class Blocks:
    """Hands out the blocks of one store. A model without this kind of state has blocks of no size.

    What has to happen to their content is noted as moves, for the next step to carry out before anything else.
    """

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self.moves: list[tuple[int, int]] = []  # (source, target), in order
        self._holders: dict[int, int] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._holders)

    def new(self) -> int:
        block = self._free.pop() if self._free else len(self._holders)
        self._holders[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> list[int]:
        shared = list(blocks)
        for block in shared:
            self._holders[block] += 1
        return shared

    def cost_to_own(self, block: int) -> int:
        return self.block_bytes if self._holders[block] > 1 else 0

    def own(self, block: int) -> int:
        """Trades a hold on a block for the only hold on the same content: a copy, if others hold it too."""
        if self._holders[block] == 1:
            return block
        copy = self.new()
        self._move(block, copy)
        self.release([block])
        return copy

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._free.append(block)
                self._move(block, DISCARD)

    def take_moves(self) -> list[tuple[int, int]]:
        moves, self.moves = self.moves, []
        return moves

    def _move(self, source: int, target: int) -> None:
        if self.block_bytes:
            self.moves.append((source, target))


@dataclass(frozen=True)
class Memory:
    """KV pages and recurrent slots, for running sequences and the cache together."""

    pages: Blocks
    slots: Blocks
    budget: int
    page_tokens: int
    most_held_pages: float = math.inf  # by running sequences, whose pages must all be on a device at once

    @property
    def recurrent(self) -> bool:
        return self.slots.block_bytes > 0

    @property
    def free(self) -> int:
        return self.budget - self.size(len(self.pages), len(self.slots))

    def size(self, pages: int, slots: int) -> int:
        return pages * self.pages.block_bytes + slots * self.slots.block_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)
