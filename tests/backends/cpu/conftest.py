import platform
import shutil
import subprocess

import pytest

from leyden.backends.cpu import backend, replay
from tests.backends.cpu import emulated
from tests.conftest import unavailable


@pytest.fixture(scope="session")
def arm_driver(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("this is an Arm machine, and runs its tiers directly")
    if not (shutil.which(emulated.COMPILER) and shutil.which(emulated.QEMU)):
        unavailable(f"{emulated.COMPILER} or {emulated.QEMU} is missing")
    return emulated.build_driver(tmp_path_factory.mktemp("arm"))


@pytest.fixture(params=emulated.CPUS)
def arm_tier(request, arm_driver, monkeypatch):
    """A tier's name. During the test, every CpuBackend computes on an emulated Arm CPU that has that tier."""
    command = [emulated.QEMU, "-cpu", emulated.CPUS[request.param], arm_driver]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        kernels = emulated.EmulatedKernels(process)
        for module in (backend, replay):
            monkeypatch.setattr(module, "_kernels", kernels)
        yield request.param
