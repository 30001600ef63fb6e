"""`CudaDevice` on a stand-in for torch.cuda, with kernels in the interpreter.

It shows that the class calls torch as torch's signatures allow, and keeps to its stream. Only a GPU can show more.
"""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from leyden.backends.gpu import presence
from leyden.backends.gpu.devices.base import TARGETS
from leyden.errors import DeviceError, DeviceFaultError, DeviceMemoryError
from leyden.selftest import timing
from leyden.selftest.catalogue import SHORT


class PretendGpu:
    def __init__(self):
        self.arch, self.count, self.error = 90, 1, None
        self.current_stream, self.capture, self.loaded = None, None, set()
        self._ticks = itertools.count()

    def empty(self, size, *, dtype, device, pin_memory=False):
        assert self.capture is None
        assert pin_memory or self.current_stream, "memory belongs to the stream that allocates it"
        if self.error:
            raise self.error
        return torch.full((size,), 0xFF, dtype=dtype)

    def run(self, launch, compile_only=False):
        from leyden.backends.gpu.devices.interpreting import interpret

        assert self.current_stream
        if compile_only:
            self.loaded.add(launch.kernel)
        elif self.capture is None:
            interpret(launch)
        else:
            assert launch.kernel in self.loaded
            self.capture.append(launch)
        return SimpleNamespace(run=None)

    @contextmanager
    def stream(self, stream):
        before, self.current_stream = self.current_stream, stream
        try:
            yield
        finally:
            self.current_stream = before

    def new_event(self, enable_timing=False):
        event = create_autospec(torch.cuda.Event, instance=True)
        event.tick = next(self._ticks)
        event.elapsed_time.side_effect = lambda later: later.tick - event.tick if enable_timing else None
        return event

    def new_stream(self, device):
        stream = create_autospec(torch.cuda.Stream, instance=True)
        stream.record_event = lambda event=None: event or SimpleNamespace(synchronize=lambda: None)
        return stream

    def new_graph(self):
        graph, launches = create_autospec(torch.cuda.CUDAGraph, instance=True), []
        graph.capture_begin.side_effect = lambda **_: setattr(self, "capture", launches)
        graph.capture_end.side_effect = lambda: setattr(self, "capture", None)
        graph.replay.side_effect = lambda: list(map(self.run, launches))
        return graph

    def torch(self):
        cuda = {
            "is_available": lambda: self.count > 0,
            "device_count": lambda: self.count,
            "get_device_name": lambda index: "Pretend 100",
            "mem_get_info": lambda device: (1 << 30, 2 << 30),
            "empty_cache": lambda: None,
            "_sleep": lambda cycles: None,
            "stream": self.stream,
        }
        cuda = {name: create_autospec(getattr(torch.cuda, name), side_effect=act) for name, act in cuda.items()}
        cuda |= {"Stream": self.new_stream, "Event": self.new_event, "CUDAGraph": self.new_graph}
        changed = {
            "cuda": SimpleNamespace(**cuda),
            "device": lambda kind, index: torch.device("cpu"),
            "empty": self.empty,
            "zeros": lambda size, device: torch.zeros(8),
            "randn": lambda rows, columns, **options: torch.randn(2, 2, **options),
        }
        return SimpleNamespace(**vars(torch) | changed)

    def driver(self):
        return SimpleNamespace(
            get_current_target=lambda: SimpleNamespace(backend="cuda", arch=self.arch),
            utils=SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 227 << 10}),
        )


@pytest.fixture
def gpu(triton, monkeypatch):
    from leyden.backends.gpu.devices import cuda

    gpu = PretendGpu()
    runtime = SimpleNamespace(driver=SimpleNamespace(active=gpu.driver()))
    monkeypatch.setattr(cuda, "torch", gpu.torch())
    monkeypatch.setattr(cuda, "triton", SimpleNamespace(runtime=runtime, __version__="3.6.0"))
    monkeypatch.setattr(cuda, "jit", gpu)
    monkeypatch.setattr(presence, "gpu_driver_found", lambda: True)
    return gpu


@pytest.mark.parametrize("name", ["linear NVFP4", "steps"])
def test_the_self_test_passes_through_its_memory_copies_and_graphs(gpu, name):
    device = presence.open_device("cuda")
    assert (device.model, device.target, device.free_bytes()) == ("Pretend 100", TARGETS["sm_90"], 1 << 30)
    SHORT[name](device)
    assert gpu.current_stream is None


def test_it_times_each_launch_against_its_ceilings(gpu):
    figures = {}
    load = timing.Load(timing.SMALL.shape, prompt_tokens=2, streams=(1,), repeats=1, heap_bytes=1 << 20)
    timing.timings(presence.open_device("cuda:0"), load, figures.__setitem__)
    assert figures["ceilings"]["bfloat16"] == 8192**3 / 0.001  # the stand-in's marks are a millisecond apart
    ops = {row["op"]: row for row in figures["replies, 1 at once"]["ops"]}
    assert ops["scan"]["ms"] == 1
    assert ops["scan"]["limit"] == "read"


@pytest.mark.parametrize(
    ("name", "facts", "sentence"),
    [
        ("cuda", {"count": 0}, r"No GPU was found by torch 2\.\S+: check its build, or pass --device cpu\.$"),
        ("cuda:2", {"count": 2}, r"There is no cuda:2: choose from cuda:0 to cuda:1\.$"),
        ("cuda", {"arch": 75}, r"The Pretend 100 is older than the Ampere that Leyden needs: pass --device cpu\.$"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused_with_the_remedy(gpu, name, facts, sentence):
    vars(gpu).update(facts)
    with pytest.raises(DeviceError, match=sentence):
        presence.open_device(name)


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), DeviceMemoryError, "is out of memory: close what else"),
        (RuntimeError("CUDA error: misaligned address\nFor debugging..."), DeviceFaultError, r"address\): start Le"),
    ],
)
def test_torchs_errors_become_one_sentence(gpu, error, kind, words):
    device = presence.open_device("cuda")
    gpu.error = error
    with pytest.raises(kind, match=words):
        device.allocate(1)
