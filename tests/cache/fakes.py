"""A stand-in for a model, whose state is simply what it has read. A wrong page or snapshot shows at once."""

import hashlib

from leyden.cache.blocks import Blocks, Memory
from leyden.cache.keys import pack

PAGE = 4  # tokens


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


def memory(budget=10**9, slot_bytes=128):
    return Memory(Blocks(4 * PAGE, Store(4 * PAGE)), Blocks(slot_bytes, Store(slot_bytes)), budget, PAGE)


def _state(memory, salt, tokens):
    """Each position's KV, and the recurrent state: all depend on everything before them."""
    digest, kv = hashlib.shake_128(salt.encode()), b""
    for token in tokens:
        digest.update(pack([token]))
        kv += digest.digest(4)
    return kv, digest.digest(memory.slots.block_bytes)


def compute(memory, salt, tokens, begin, end, pages, slot):
    """Checks that the state holds tokens[:begin], and advances it to tokens[:end]."""
    kv, recurrent = _state(memory, salt, tokens[:begin])
    assert b"".join(memory.pages.store.read(page) for page in pages)[: 4 * begin] == kv
    assert begin == 0 or memory.slots.store.read(slot) == recurrent
    kv, recurrent = _state(memory, salt, tokens[:end])
    for position in range(begin, end):
        at = position % PAGE * 4
        memory.pages.store.read(pages[position // PAGE])[at : at + 4] = kv[4 * position : 4 * position + 4]
    memory.slots.store.write(slot, recurrent)


def visit(cache, memory, tokens, keep_at, salt=""):
    """One request from start to end. Returns where it resumed, and why not later."""
    key = pack(tokens)
    match = cache.match(salt, key)
    pages, slot = cache.resume(match, len(tokens))
    position = cached = cache.restore(salt, key, match.position, pages, slot)
    cache.observe(salt, key, keep_at)
    for stop in [*(stop for stop in keep_at if stop > cached), len(tokens)]:
        compute(memory, salt, tokens, position, stop, pages, slot)
        position = stop
        if stop in keep_at:
            cache.keep(salt, pack(tokens[:stop]), pages, slot, last_use=False)
    memory.pages.release(pages)
    memory.slots.release([slot])
    while cache.unsaved:
        cache.save_some()
    return cached, match.miss
