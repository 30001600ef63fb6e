"""Reference-counted block numbers."""

from collections.abc import Iterable
from typing import Protocol


class BlockStore(Protocol):
    def copy(self, source: int, target: int) -> None: ...

    def discard(self, block: int) -> None: ...


class Blocks:
    """Hands out the blocks of one store. The caller sees to it that the store is large enough."""

    def __init__(self, block_bytes: int, store: BlockStore) -> None:
        self.block_bytes, self._store = block_bytes, store
        self._holders: dict[int, int] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._holders)

    @property
    def used_bytes(self) -> int:
        return len(self) * self.block_bytes

    def new(self) -> int:
        block = self._free.pop() if self._free else len(self._holders)
        self._holders[block] = 1
        return block

    def clone(self, source: int) -> int:
        block = self.new()
        self._store.copy(source, block)
        return block

    def share(self, blocks: Iterable[int]) -> list[int]:
        shared = list(blocks)
        for block in shared:
            self._holders[block] += 1
        return shared

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._free.append(block)
                self._store.discard(block)
