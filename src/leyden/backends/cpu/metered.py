"""The CPU back end with a clock on every kernel, and the ceilings to hold the times against."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from leyden.backends.base import Layers, Segment
from leyden.backends.cpu import _kernels
from leyden.backends.cpu.backend import CpuBackend
from leyden.backends.cpu.replay import CpuBatch, RecordedStep
from leyden.backends.work import Work
from leyden.checkpoint.formats import Weight

_PROBED_ROWS, _PROBED_FLOATS = 2048, 1 << 16  # 512 MiB, more than a CPU's caches hold


def _bytes(weight: Weight) -> int:
    return weight.data.size + (0 if weight.block_scales is None else weight.block_scales.size)


def _arithmetic(weight: Weight, exact: bool, tier: str) -> str:
    if tier == "amx" and weight.format in ("BF16", "FP8", "FP8_ROWS", "NVFP4"):
        return "bfloat16"
    if weight.format in ("F32", "F16") or (exact and weight.format == "BF16"):
        return "float32"
    return "int16" if weight.format in ("BF16", "FP8", "FP8_ROWS", "FP8_BLOCKS") else "int8"


def _hollow(value: Any) -> Any:
    floats = isinstance(value, np.ndarray) and value.dtype == np.float32
    return np.broadcast_to(np.float32(0), value.shape) if floats else value


class _Logged:
    """Notes the arguments of each kernel that is timed."""

    def __init__(self, cpu: _kernels.Cpu) -> None:
        self._cpu = cpu
        self.segments: Sequence[Segment] = ()  # of the latest batch
        self.calls: list[tuple[str, tuple[Any, ...], Sequence[Segment]]] = []

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._cpu, name)

        def logged(*arguments: Any) -> None:
            kernel(*arguments)
            # Shapes only: to keep a large step's arrays would take gigabytes.
            kept = arguments if len(arguments[0]) <= 16 else tuple(map(_hollow, arguments))
            self.calls.append((name, kept, self.segments))

        setattr(self, name, kernel if name in ("sample", "record", "play", "seconds", "scale_rows") else logged)
        return getattr(self, name)


class MeteredBackend(CpuBackend):
    def __init__(self, threads: int, tier: str | None = None) -> None:
        super().__init__(threads, tier)
        self._weights: dict[object, tuple[Sequence[Weight], str]] = {}
        self._bare: _kernels.Cpu = self._cpu
        self._cpu: Any = _Logged(self._bare)
        self._recorded_calls: dict[Layers, list[tuple[str, tuple[Any, ...], Sequence[Segment]]]] = {}

    def ceilings(self) -> dict[str, float]:
        """Bytes or multiply-adds a second: the best of several tries."""
        memory, best = np.ones((_PROBED_ROWS, _PROBED_FLOATS), np.float32), defaultdict[str, float](float)
        for kind in [*_kernels.Ceiling] * 8:
            began = time.perf_counter()
            best[kind.name] = max(best[kind.name], self._bare.probe(kind, memory) / (time.perf_counter() - began))
        return {name: rate for name, rate in best.items() if rate}  # not every tier has every arithmetic

    def matrix(self, weight: Weight, exact: bool = False) -> _kernels.Matrix:
        self._weights[matrix := super().matrix(weight, exact)] = [weight], _arithmetic(weight, exact, self.name)
        return matrix

    def experts(self, ups: Sequence[Weight], downs: Sequence[Weight], gates: Sequence[Weight] = ()) -> _kernels.Experts:
        experts = super().experts(ups, downs, gates)
        self._weights[experts] = [ups[0], downs[0], *gates[:1]], _arithmetic(ups[0], True, self.name)
        return experts

    def batch(self, segments: Sequence[Segment]) -> Any:
        self._cpu.segments = segments
        return super().batch(segments)

    def _record(self, layers: Layers, tokens: Sequence[int], batch: CpuBatch) -> RecordedStep:
        earlier, self._cpu.calls = self._cpu.calls, []
        try:
            return super()._record(layers, tokens, batch)
        finally:
            self._recorded_calls[layers], self._cpu.calls = self._cpu.calls, earlier

    def _play(self, step: RecordedStep) -> None:
        segments = self._cpu.segments
        self._cpu.calls += [(name, arguments, segments) for name, arguments, _ in self._recorded_calls[step.layers]]
        super()._play(step)

    def start_account(self) -> None:
        self._cpu.calls.clear()
        self._bare.itemise()

    def account(self, work: defaultdict[str, Work]) -> None:
        """Adds the kernels that have run since `start_account` to `work`."""
        for call, seconds in zip(self._cpu.calls, self._bare.itemise(), strict=True):
            name, read, macs, arithmetic = self._describe(*call)
            work[name] += Work(seconds, read, macs, arithmetic)

    def _describe(
        self, name: str, arguments: tuple[Any, ...], segments: Sequence[Segment]
    ) -> tuple[str, int, int, str]:
        x = arguments[0]
        read, macs, arithmetic = 0, 0, "float32"
        if name in ("linear", "moe"):
            weights, arithmetic = self._weights[arguments[1]]
            rows, chosen = len(weights[0].data), arguments[2] if name == "moe" else np.zeros(len(x))
            read = sum(map(_bytes, weights)) * len(np.unique(chosen))
            macs = len(weights) * rows * x.shape[1] * chosen.size
            name = f"{name} {weights[0].format} {rows}x{x.shape[1]}"
        elif name in ("scan", "delta"):
            floats = arguments[-3].shape[1]
            read = 8 * floats * len(segments)  # the state is written too
            macs = (3 if name == "scan" else 4) * floats * len(x)
        elif name == "attention":
            read = 4 * arguments[1].shape[1] * sum(s.position + s.count for s in segments)
            macs = x.shape[1] * sum(s.count * (2 * s.position + s.count + 1) for s in segments)
        return name, read, macs, arithmetic
