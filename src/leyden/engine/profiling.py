"""Times each op of a real engine's steps, for `leyden profile`."""

import itertools
import random
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from leyden.backends.base import Backend
from leyden.backends.cpu.metered import MeteredBackend
from leyden.backends.gpu.backend import GpuBackend
from leyden.backends.gpu.devices.base import RealDevice
from leyden.backends.work import Work
from leyden.engine.checkpoints import Checkpoints
from leyden.engine.device_choice import choose_device, kernels_asked_for
from leyden.engine.engine import Engine
from leyden.engine.loading import thread_count
from leyden.engine.types import EngineOptions, Failure, Request, Sampling
from leyden.errors import LeydenError

_Works = defaultdict[str, Work]


class _Meter(Protocol):
    ops: Backend
    ceilings: dict[str, float]
    slows_steps: bool  # so that they must be run again without it, for their speed

    def start(self) -> None: ...

    def add_to(self, works: _Works) -> None:
        """The kernels that have run since `start`."""


class _CpuMeter:
    slows_steps = False

    def __init__(self, options: EngineOptions) -> None:
        self._metered = MeteredBackend(thread_count(options.threads), kernels_asked_for(options))
        self.ops: Backend = self._metered
        self.ceilings = self._metered.ceilings()

    def start(self) -> None:
        self._metered.start_account()

    def add_to(self, works: _Works) -> None:
        self._metered.account(works)


class _GpuMeter:
    slows_steps = True

    def __init__(self, device: RealDevice) -> None:
        from leyden.backends.gpu.metered import MeteredDevice  # it imports Triton

        self._metered = MeteredDevice(device)
        self.ops: Backend = GpuBackend(self._metered)
        self.ceilings = device.ceilings()

    def start(self) -> None:
        self._metered.start_clock()

    def add_to(self, works: _Works) -> None:
        for name, work in self._metered.stop_clock().items():
            works[name] += work


class Profiler:
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        chosen = choose_device(Checkpoints(folder, options), options)
        self._meter: _Meter = _CpuMeter(options) if chosen is None or isinstance(chosen, str) else _GpuMeter(chosen)
        self._engine = Engine(folder, options, self._meter.ops)
        self.place = replace(self._engine.info, why_cpu=chosen if isinstance(chosen, str) else None).place
        self._ids = itertools.count()

    def report(self, prompt_tokens: int, steps: int, streams: int) -> dict[str, Any]:
        info = self._engine.info
        if prompt_tokens + steps + 1 >= info.max_model_len:
            raise LeydenError(f"The prompt and the steps do not fit the context of {info.max_model_len:,} tokens.")
        while self._engine.warm():
            pass
        self._run(min(prompt_tokens, 64), 0, 1, metered=True)  # the first step is slower

        phases = timed = self._run(prompt_tokens, steps, streams, metered=True)
        if self._meter.slows_steps:
            timed = self._run(prompt_tokens, steps, streams, metered=False)
        report = {
            "version": 1,
            "device": info.device,
            "kernels": info.kernels,
            "threads": info.threads,
            "ceilings": self._meter.ceilings,
        }
        for name, tokens in (("prefill", prompt_tokens), ("decode", steps * streams)):
            (_, works), (seconds, _) = phases[name], timed[name]
            report[name] = self._summary(works, seconds, tokens)
        return report

    def _run(self, prompt_tokens: int, steps: int, streams: int, metered: bool) -> dict[str, tuple[float, _Works]]:
        """The same requests each time."""
        rng = random.Random(0)
        requests: list[Request] = []

        def submit(length: int) -> None:
            prompt = rng.choices(range(self._engine.info.vocab_size), k=length)
            requests.append(Request(next(self._ids), prompt, Sampling(seed=len(requests), ignore_eos=True)))
            self._engine.submit(requests[-1])

        submit(prompt_tokens)
        prefill = self._phase(prompt_tokens, metered)
        for _ in range(1, streams):
            submit(1)
        decode = self._phase(steps * streams, metered)
        for request in requests:
            self._engine.cancel(request.id)
        return {"prefill": prefill, "decode": decode}

    def _phase(self, tokens: int, metered: bool) -> tuple[float, _Works]:
        """Runs until that many tokens are computed."""
        engine = self._engine
        works = _Works(Work)
        seconds = 0.0
        end = engine.load().computed_tokens + tokens
        while engine.busy and engine.load().computed_tokens < end:
            if metered:
                self._meter.start()
            began = time.perf_counter()
            outputs = engine.step()
            seconds += time.perf_counter() - began
            if metered:
                self._meter.add_to(works)
            if failure := next((output for output in outputs if isinstance(output, Failure)), None):
                raise failure.error()
        return seconds, works

    def _summary(self, works: _Works, seconds: float, tokens: int) -> dict[str, Any]:
        rest = max(0.0, seconds - sum(work.seconds for work in works.values()))
        ranked = sorted([*works.items(), ("Python and sampling", Work(rest))], key=lambda item: -item[1].seconds)
        rows = [
            {"op": name, "ms_per_token": 1000 * work.seconds / tokens} | work.against(self._meter.ceilings)
            for name, work in ranked
        ]
        return {"tokens_per_second": tokens / seconds, "ops": rows}
