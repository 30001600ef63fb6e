"""A model's steps on random weights: each op against the device's ceilings, and the whole step with no clock on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from leyden.backends.base import PAGE_TOKENS
from leyden.backends.gpu.devices.base import RealDevice
from leyden.backends.gpu.graphs import MOST_GRAPH_ROWS
from leyden.backends.gpu.metered import MeteredDevice
from leyden.backends.gpu.presence import open_device
from leyden.child_process import channel_to_parent
from leyden.selftest import shapes
from leyden.selftest.results import attempt
from leyden.selftest.step_checks import Sequences, greedy


@dataclass(frozen=True)
class Load:
    shape: shapes.Shape
    prompt_tokens: int
    streams: tuple[int, ...]
    repeats: int
    heap_bytes: int


FULL = Load(shapes.LIGHTNING, 8192, streams=(1, 16, 256), repeats=10, heap_bytes=3 << 30)
SMALL = Load(shapes.SMALL_LIGHTNING, 20, streams=(1, 2), repeats=1, heap_bytes=16 << 20)


def timings(device: RealDevice, load: Load, publish: Callable[[str, Any], None]) -> None:
    """Each figure is published as soon as it is known, so that a later failure does not lose it."""
    ceilings = device.ceilings()
    publish("ceilings", ceilings)
    metered = MeteredDevice(device)
    model, ops = shapes.build(load.shape, metered)
    model.embed([0])
    ops.reserve(load.heap_bytes, load.heap_bytes // 4, MOST_GRAPH_ROWS)

    # A stream is given two slots, and pages for the whole context.
    layout = model.layout
    stream_bytes = 2 * layout.slot_bytes + layout.page_bytes * (load.prompt_tokens // PAGE_TOKENS + 1)
    affordable = [count for count in load.streams if count * stream_bytes < 0.9 * device.free_bytes()]
    run = Sequences(model, ops, max(affordable), load.prompt_tokens + 1)
    rng = np.random.default_rng(0)

    def step(position: int, count: int, streams: int) -> None:
        tokens = rng.integers(0, model.vocab_size, count * streams).tolist()
        batch = ops.batch([run.segment(sequence, position, count) for sequence in range(streams)])
        (hidden,) = ops.queued(run.layers, tokens, batch)
        last_rows = ops.take(hidden, range(count - 1, count * streams, count))
        if ops.sample(model.logits(last_rows), greedy(streams)).min() < 0:
            raise ArithmeticError("the logits are not finite")

    def measure(name: str, position: int, count: int, streams: int) -> None:
        seconds = []
        for _ in range(1 + load.repeats):  # the first compiles
            began = time.perf_counter()
            step(position, count, streams)
            seconds.append(time.perf_counter() - began)
        metered.start_clock()
        step(position, count, streams)
        works = sorted(metered.stop_clock().items(), key=lambda item: -item[1].seconds)
        rows = [{"op": op, "ms": 1000 * work.seconds} | work.against(ceilings) for op, work in works]
        best = min(seconds[1:])
        publish(name, {"ms": 1000 * best, "tokens_per_second": count * streams / best, "ops": rows})

    measure(f"a prompt of {load.prompt_tokens}", 0, load.prompt_tokens, 1)
    # Every stream goes on from a copy of that prompt's state.
    prompt = run.segment(0, 0, load.prompt_tokens)
    for sequence in range(1, max(affordable)):
        run.state.slots.copy(prompt.slot, sequence)
        for source, target in zip(prompt.pages, run.segment(sequence, 0, 1).pages, strict=True):
            run.state.pages.copy(source, target)
    for streams in affordable:
        measure(f"replies, {streams} at once", load.prompt_tokens, 1, streams)


def main() -> None:
    """As a child of `gpu_check`."""
    parent = channel_to_parent()
    name = parent.receive()

    def measure() -> None:
        timings(open_device(name), SMALL if name == "interpreter" else FULL, lambda *figure: parent.send(figure))

    parent.send(attempt("timings", measure))


if __name__ == "__main__":
    main()
