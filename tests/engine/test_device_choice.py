"""`--device`, with the interpreter standing in for a GPU."""

import subprocess
import sys

import gguf
import pytest

from leyden import LLM, LeydenError
from leyden.backends.gpu import presence
from leyden.selftest import verdicts
from leyden.selftest.results import Outcome
from tests.checkpoint import ggufs
from tests.running import leyden

PASSED = Outcome("scan", True, 1)
WRONG = Outcome("scan", False, 1, "3 of 9 values differ")
CRASHED = Outcome("scan", False, 1, "out of memory", conclusive=False)


@pytest.fixture
def gpu(triton, monkeypatch, tmp_path):
    """Its `outcomes` are those of the next self-tests."""
    from leyden.backends.gpu.devices.interpreter import InterpreterDevice

    device = InterpreterDevice()
    device.model, device.outcomes = "Pretend 100", [PASSED]
    monkeypatch.setenv("LEYDEN_HOME", str(tmp_path))
    monkeypatch.delenv("LEYDEN_KERNELS", raising=False)
    monkeypatch.setattr(presence, "gpu_driver_found", lambda: True)
    monkeypatch.setattr(presence, "open_device", lambda name: device)
    monkeypatch.setattr(verdicts, "self_test", lambda device, name: [device.outcomes.pop(0)])
    return device


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.delenv("LEYDEN_KERNELS", raising=False)
    monkeypatch.setattr(presence, "gpu_driver_found", lambda: False)


def test_auto_takes_a_gpu_that_passes_and_tests_it_again_only_after_a_change(gpu, llama, monkeypatch):
    assert [LLM(llama).device for _ in range(2)] == ["Pretend 100"] * 2
    changes = [
        (gpu, "driver", lambda: "another"),
        (gpu, "model", "Pretend 200"),
        (verdicts, "kernel_digest", lambda: "other kernels"),
    ]
    for change in changes:
        monkeypatch.setattr(*change)
        gpu.outcomes = [PASSED]
        assert [LLM(llama).device for _ in range(2)] == [gpu.model] * 2
        assert gpu.outcomes == []


def test_a_wrong_value_is_remembered_and_an_error_is_not(gpu, llama):
    gpu.outcomes = [CRASHED, WRONG]
    for _ in range(3):
        assert LLM(llama).place.startswith(
            "on the CPU (the Pretend 100 failed the self-test of scan; `leyden selftest`"
        )
    assert gpu.outcomes == []


def test_a_model_that_does_not_fit_goes_to_the_cpu_or_is_refused(gpu, hybrid):
    gpu.free_bytes = lambda: 100 << 20
    assert "MiB on the Pretend 100, which has 100 free): " in LLM(hybrid).place
    with pytest.raises(
        LeydenError, match=r"100 free: lower --max-model-len, pass --speculate off, or pass --device cpu"
    ):
        LLM(hybrid, device="cuda")


def test_a_format_that_the_gpu_lacks_is_named(gpu, tmp_path):
    from tests.toys import write_qwen

    metadata, tensors = ggufs.convert(write_qwen(tmp_path, "qwen3", intermediate_size=64))
    name, kind = "blk.0.ffn_down.weight", gguf.GGMLQuantizationType.Q5_1
    file = ggufs.write(tmp_path / "m.gguf", metadata, tensors | {name: (gguf.quantize(tensors[name], kind), kind)})
    assert LLM(file).place.startswith("on the CPU (the model has Q5_1 weights, and a GPU runs only NVFP4")
    with pytest.raises(LeydenError, match=r"^The model has Q5_1 weights, .*: pass --device cpu\.$"):
        LLM(file, device="cuda")


def test_without_a_gpu_auto_says_so_and_cuda_is_refused_before_any_download(no_gpu, llama):
    assert LLM(llama).place.startswith("on the CPU (no GPU was found): ")
    assert "CPU" not in LLM(llama, device="cpu").place
    with pytest.raises(LeydenError, match=r"^No GPU was found: install its driver, or pass --device cpu\.$"):
        LLM("nobody/nothing", device="cuda:1")


def test_without_the_extra_both_name_it(gpu, llama, monkeypatch):
    monkeypatch.setattr(presence, "gpu_extra_installed", lambda: False)
    assert LLM(llama).place.startswith("on the CPU (to use the GPU, install Leyden's extra `gpu`): ")
    with pytest.raises(LeydenError, match=r"^A GPU needs torch and Triton: install Leyden's extra `gpu`, or pass"):
        LLM(llama, device="cuda")


@pytest.mark.parametrize("command", ["chat", "serve", "profile"])
def test_an_unknown_device_is_refused_in_one_line(command):
    result = leyden(command, "nobody/nothing", "--device", "gpu")
    assert result.returncode == 1
    assert result.stderr == "leyden: device must be auto, cpu, cuda, cuda:N or interpreter, not 'gpu'.\n"


def test_the_cpu_imports_neither_torch_nor_triton(hybrid):
    program = (
        "import sys, leyden, leyden.cli, leyden.server.run, leyden.engine.process.worker, leyden.engine.profiling\n"
        "list(leyden.LLM(sys.argv[1], device='cpu').complete([5], leyden.Sampling(max_tokens=2)))\n"
        "print({'torch', 'triton'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, hybrid], text=True) == "set()\n"
