from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leyden.backends.gpu.store import DeviceStore
from leyden.errors import DeviceMemoryError
from tests.engine.test_failures import raising

PARTS = [12, 300]
BLOCKS, FRAMES = 7, 3
block = st.integers(0, BLOCKS - 1)
actions = st.tuples(st.sampled_from(["write", "compute", "copy", "exchange", "discard"]), block, block)


@pytest.fixture(scope="module")
def device(triton):
    from leyden.backends.gpu.devices.interpreter import InterpreterDevice

    return InterpreterDevice()


def act(store, device, held, mark, action, first, second):
    """On the store, and on `held`, which says what each block should contain."""
    content = bytes([mark % 256]) * sum(PARTS)
    if action == "write":
        store.write(first, memoryview(content))
        held[first] = content
    elif action == "compute":  # as a kernel does: it changes one part in place
        frame, _ = store.frames_of(np.array([first, second])).tolist()
        device.upload(store.part(0).frames("uint8").rows(frame, 1).pointer, np.full(PARTS[0], mark % 256, np.uint8))
        if first in held:
            held[first] = content[: PARTS[0]] + held[first][PARTS[0] :]
    elif action == "discard":
        store.discard(first)
        held.pop(first, None)
    elif first != second and first in held and action == "copy":
        store.copy(first, second)
        held[second] = held[first]
    elif first != second and first in held and second in held:
        store.exchange(np.array([first]), np.array([second]))
        held[first], held[second] = held[second], held[first]


@given(st.lists(actions, max_size=60))
def test_blocks_keep_their_content_with_fewer_frames_than_blocks(device, script):
    store, held = DeviceStore(device, BLOCKS, PARTS, FRAMES), {}
    for mark, action in enumerate(script):
        act(store, device, held, mark, *action)
        assert {number: bytes(store.read(number)) for number in held} == held


@given(st.lists(st.tuples(actions, st.integers(1, 70)), min_size=20, max_size=60))
def test_an_interrupt_spoils_no_block_but_those_being_written(device, script):
    store, held = DeviceStore(device, BLOCKS, PARTS, FRAMES), {}
    for number in range(BLOCKS):
        act(store, device, held, number, "write", number, number)
    for mark, ((action, first, second), line) in enumerate(script):
        places = Counter()
        with raising(KeyboardInterrupt, line, places):
            act(store, device, held, mark, action, first, second)
        if places:
            for written in {"copy": [second], "exchange": [first, second]}.get(action, [first]):
                act(store, device, held, mark, "write", written, written)
        assert {number: bytes(store.read(number)) for number in held} == held
    assert sorted(store.frames_of(np.arange(FRAMES))) == list(range(FRAMES))  # and no frame is lost


def test_a_step_that_needs_more_frames_than_there_are_is_refused(device):
    with pytest.raises(DeviceMemoryError, match="max-num-seqs"):
        DeviceStore(device, BLOCKS, PARTS, FRAMES).frames_of(np.arange(FRAMES + 1))
