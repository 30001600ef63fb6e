"""The kernel tests and the pins once more: on every x86 tier, emulated by SIMDe, and under ASan and UBSan."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nanobind

from tests.conftest import unavailable

ROOT = Path(__file__).resolve().parents[3]


def run(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0, result.stdout[-6000:]
    return result.stdout.strip()


def test_every_tier_is_right_and_clean():
    if sys.platform != "linux" or not shutil.which("g++"):
        unavailable("the sanitizers are set up for GCC on Linux")
    build = ROOT / "build/checked"
    settings = {"LEYDEN_CHECKED": "ON", "CMAKE_CXX_COMPILER": "g++", "CMAKE_BUILD_TYPE": "Debug"}
    settings |= {"Python_EXECUTABLE": sys.executable, "nanobind_DIR": nanobind.cmake_dir()}
    run("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *(f"-D{key}={value}" for key, value in settings.items()))
    run("cmake", "--build", build)
    environment = os.environ | {
        "LEYDEN_TEST_KERNELS": str(next(build.glob("_kernels*.so"))),
        "LD_PRELOAD": " ".join(run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free everything at exit
    }
    tests = [f"tests/backends/cpu/{name}.py" for name in ("test_kernels", "test_amx", "bits/test_ops")]
    options = ["-qsx", "-rp", "-p", "no:cacheprovider"]
    assert "avx512" in run(sys.executable, "-m", "pytest", *tests, *options, env=environment, cwd=ROOT)
