"""Token ids packed into bytes, which compare, slice and hash at the speed of memory."""

from collections.abc import Sequence

import numpy as np

ID_BYTES = 4


def pack(ids: Sequence[int]) -> bytes:
    return np.array(ids, "<i4").tobytes()


def prefix(key: bytes, length: int) -> bytes:
    return key[: length * ID_BYTES]


def length_of(key: bytes) -> int:
    return len(key) // ID_BYTES


def shared_length(first: bytes | memoryview, second: bytes | memoryview) -> int:
    """How many leading ids are equal."""
    count = min(len(first), len(second)) // ID_BYTES
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count
