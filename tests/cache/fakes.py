"""A stand-in for a model, whose state is simply what it has read. A wrong page or snapshot shows at once."""

import hashlib
import zlib

import numpy as np

from leyden.cache.blocks import DISCARD, Blocks, Memory
from leyden.cache.disk import DiskStore, Restore
from leyden.cache.files import StateFiles
from leyden.cache.keys import pack
from leyden.cache.matching import Query
from leyden.cache.prefix import PrefixCache

PAGE = 4  # tokens
_WEIGHTS = np.random.default_rng(0).integers(2**32, size=1 << 16, dtype=np.uint32) | 1  # odd, so no token is lost


class Store:
    def __init__(self, size):
        self.size, self.blocks = size, {}

    def read(self, block):
        return memoryview(self.blocks.setdefault(block, bytearray(b"\xee" * self.size)))

    def write(self, block, data):
        self.read(block)[:] = data

    def copy(self, source, target):
        self.write(target, self.read(source))

    def discard(self, block):
        self.blocks.pop(block, None)


class Model:
    def __init__(self, budget=10**9, slot_bytes=128, page=PAGE):
        self.pages, self.slots = Store(4 * page), Store(slot_bytes)
        self.memory = Memory(Blocks(4 * page), Blocks(slot_bytes), budget, page)

    def disk(self, folder, limit=10**6, fingerprint="weights"):
        return DiskStore(StateFiles(folder, limit, fingerprint), fingerprint, self.memory, self.pages, self.slots)

    def move(self, page_moves, slot_moves):
        for store, moves in (self.pages, page_moves), (self.slots, slot_moves):
            for source, target in moves:
                store.discard(source) if target == DISCARD else store.copy(source, target)

    def settle(self):
        self.move(self.memory.pages.take_moves(), self.memory.slots.take_moves())

    def compute(self, salt, tokens, begin, end, pages, slot):
        """Checks that the state holds tokens[:begin], and advances it to tokens[:end]."""
        kv, recurrent = self._state(salt, tokens[:begin])
        assert b"".join(self.pages.read(page) for page in pages[: -(-begin // PAGE)])[: 4 * begin] == kv
        assert begin == 0 or self.slots.read(slot) == recurrent
        kv, recurrent = self._state(salt, tokens[:end])
        for position in range(begin, end):
            at = position % PAGE * 4
            self.pages.read(pages[position // PAGE])[at : at + 4] = kv[4 * position : 4 * position + 4]
        self.slots.write(slot, recurrent)

    def _state(self, salt, tokens):
        """Each position's KV, and the recurrent state: all depend on everything before them."""
        terms = (np.array(tokens, np.uint32) + 1) * _WEIGHTS[: len(tokens)]
        kv = (terms.cumsum(dtype=np.uint32) + np.uint32(zlib.crc32(salt.encode()))).tobytes()
        return kv, hashlib.shake_128(salt.encode() + pack(tokens)).digest(self.slots.size)


class Visitor:
    """A cache, and one request after another from start to end."""

    def __init__(self, capacity=10**6, slot_bytes=128, folder=None, **disk):
        self.model = Model(slot_bytes=slot_bytes)
        self.cache = PrefixCache(self.model.memory, capacity, saving=bool(folder))
        self.disk = folder and self.model.disk(folder, **disk)

    def __call__(self, tokens, keep_at=(), salt="", boundaries=()):
        """Returns where it resumed, and why not later."""
        model, cache, key = self.model, self.cache, pack(tokens)
        query = Query(salt, key, len(tokens) - 1, boundaries)
        match = cache.match(query)
        pages, slot = cache.resume(match, len(tokens))
        model.settle()
        position = match.position
        if self.disk:
            position = self.disk.restore(Restore(salt, key, position, self.disk.find(query, position), pages, slot))
        cached = position
        cache.observe_prompt(salt, key, keep_at)
        for stop in [*(stop for stop in keep_at if stop > cached), len(tokens)]:
            model.compute(salt, tokens, position, stop, pages, slot)
            position = stop
            if stop in keep_at:
                cache.keep(salt, pack(tokens[:stop]), pages, slot)
                model.settle()
        model.memory.pages.release(pages)
        model.memory.slots.release([slot])
        cache.trim()
        while cache.unsaved:
            self.disk.save(cache.next_save()[1])
        return cached, match.miss
