"""A real GPU. torch gives its memory, its stream and its graphs, and does none of a model's arithmetic."""

import gc
import platform
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from leyden.backends.gpu.devices import jit
from leyden.backends.gpu.devices.base import Buffer, Bytes, Launch, Pointer, Target
from leyden.errors import DeviceError, DeviceFaultError, DeviceMemoryError

_LEAST_CAPABILITY = 80  # the first with bfloat16 on its tensor cores
_MOST_PINNED_BYTES = 256 << 20  # of uploads that have not yet arrived
_PROBED_BYTES = 512 << 20  # far more than a GPU's cache holds
# While kernels are timed the GPU is held back until Python has launched them all, or it would time Python.
_TIMED_AT_ONCE = 64
_HEAD_START_CYCLES = 40_000_000


class CudaDevice:
    """ROCm's torch goes by the same names, so this serves AMD's GPUs too."""

    def __init__(self, index: int) -> None:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if not count:
            raise DeviceError(f"no GPU was found by torch {torch.__version__}", "check its build, or pass --device cpu")
        if index >= count:
            raise DeviceError(f"there is no cuda:{index}", f"choose from cuda:0 to cuda:{count - 1}")
        self._place = torch.device("cuda", index)
        self.model: str = torch.cuda.get_device_name(index)
        self.waited_seconds = 0.0
        self._pinned_bytes = 0
        with self._errors_explained():
            self._stream = torch.cuda.Stream(self._place)  # type: ignore[no-untyped-call]
        with self._in_stream():
            driver = triton.runtime.driver.active
            found = driver.get_current_target()
            shared_bytes = driver.utils.get_device_properties(index)["max_shared_mem"]
        if found.backend == "cuda" and found.arch < _LEAST_CAPABILITY:
            raise DeviceError(f"the {self.model} is older than the Ampere that Leyden needs")
        self.target = Target(f"sm_{found.arch}" if found.backend == "cuda" else found.arch, shared_bytes)
        self.arithmetic = f"{self.target.name}, Triton {triton.__version__}"

    @contextmanager
    def _errors_explained(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            remedy = "close what else is using it, or lower --max-model-len or --max-num-seqs"
            raise DeviceMemoryError(f"the {self.model} is out of memory", remedy) from None
        except RuntimeError as error:  # as torch and Triton both report the driver's errors
            cause = str(error).partition("\n")[0].rstrip(".")
            raise DeviceFaultError(f"the {self.model} failed ({cause})", "start Leyden again") from error

    @contextmanager
    def _in_stream(self) -> Iterator[None]:
        """Its own, so that a program which uses Leyden as a library keeps its device and stream as they were."""
        with self._errors_explained(), torch.cuda.stream(self._stream):
            yield

    @property
    def total_bytes(self) -> int:
        with self._in_stream():
            _, total = torch.cuda.mem_get_info(self._place)
        return total

    def free_bytes(self) -> int:
        gc.collect()  # a model that was dropped and its graphs refer to one another
        with self._in_stream():
            torch.cuda.empty_cache()
            free, _ = torch.cuda.mem_get_info(self._place)
        return free

    def allocate(self, size: int) -> Buffer:
        with self._in_stream():
            memory = torch.empty(size, dtype=torch.uint8, device=self._place)
        return Buffer(memory.data_ptr(), size, memory)

    def upload(self, target: Pointer, data: NDArray[Any]) -> None:
        self._pinned_bytes += data.nbytes
        if self._pinned_bytes > _MOST_PINNED_BYTES:
            self.wait()
        with self._in_stream():
            # torch does not hand a pinned block out again until the copy from it has ended.
            pinned = _pinned(data.nbytes)
            np.copyto(pinned.numpy().view(data.dtype).reshape(data.shape), data)
            _bytes_at(target, data.nbytes).copy_(pinned, non_blocking=True)

    def download(self, source: Pointer, size: int) -> Callable[[], Bytes]:
        with self._in_stream():
            pinned = _pinned(size)
            pinned.copy_(_bytes_at(source, size), non_blocking=True)
            arrived = self._stream.record_event()

        def result() -> Bytes:
            self._wait_for(arrived)
            return pinned.numpy().copy()  # pinned memory is too scarce to keep

        return result

    def copy(self, source: Pointer, target: Pointer, size: int) -> None:
        with self._in_stream():
            _bytes_at(target, size).copy_(_bytes_at(source, size))

    def launch(self, launch: Launch) -> None:
        with self._in_stream():
            jit.run(launch)

    def prepare(self, launch: Launch) -> None:
        with self._in_stream():
            _ = jit.run(launch, compile_only=True).run  # reading this loads the binary

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        for launch in launches:  # nothing may be loaded during a capture
            self.prepare(launch)
        graph = torch.cuda.CUDAGraph()
        # On a stream apart, since other threads go on copying state on the main one.
        with self._errors_explained(), torch.cuda.stream(torch.cuda.Stream(self._place)):  # type: ignore[no-untyped-call]
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for launch in launches:
                    jit.run(launch)
            finally:
                graph.capture_end()

        def replay() -> None:
            with self._in_stream():
                graph.replay()

        return replay

    def wait(self) -> None:
        self._wait_for(self._stream)
        self._pinned_bytes = 0

    def driver(self) -> str:
        if torch.version.hip:  # AMD's driver is part of the kernel
            return f"HIP {torch.version.hip}, Linux {platform.release()}"
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split()[0]
        return "unknown"

    def timed(self, launches: Sequence[Launch]) -> list[float]:
        seconds = []
        for first in range(0, len(launches), _TIMED_AT_ONCE):
            some = launches[first : first + _TIMED_AT_ONCE]
            for launch in some:
                self.prepare(launch)
            with self._in_stream():
                torch.cuda._sleep(_HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
                marks = [self._mark()]
                for launch in some:
                    jit.run(launch)
                    marks.append(self._mark())
            self.wait()
            seconds += [before.elapsed_time(after) / 1000 for before, after in pairwise(marks)]
        return seconds

    def ceilings(self) -> dict[str, float]:
        """By torch's own kernels, which here are only a yardstick."""
        with self._in_stream():
            memory = torch.zeros(_PROBED_BYTES // 4, device=self._place)
            found = {"read": _PROBED_BYTES / self._best_seconds(memory.sum)}
            for dtype, side in (("bfloat16", 8192), ("float32", 2048)):
                square = torch.randn(side, side, dtype=getattr(torch, dtype), device=self._place)
                found[dtype] = side**3 / self._best_seconds(partial(torch.matmul, square, square))
        return found

    def _best_seconds(self, work: Callable[[], object]) -> float:
        marks = [self._mark()]
        for _ in range(8):
            work()
            marks.append(self._mark())
        self.wait()
        milliseconds: float = min(before.elapsed_time(after) for before, after in pairwise(marks))
        return milliseconds / 1000

    def _mark(self) -> Any:
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]

    def _wait_for(self, stream_or_event: Any) -> None:
        began = time.perf_counter()
        with self._errors_explained():
            stream_or_event.synchronize()
        self.waited_seconds += time.perf_counter() - began


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _bytes_at(pointer: Pointer, size: int) -> torch.Tensor:
    memory: torch.Tensor = pointer.buffer.allocation
    return memory.narrow(0, pointer.data_ptr() - memory.data_ptr(), size)
