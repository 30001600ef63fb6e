"""scripts/gpu-check and `leyden selftest`, rehearsed in the interpreter."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from leyden.backends.gpu.identity import kernel_digest
from leyden.errors import LeydenError
from leyden.selftest import catalogue
from tests.running import invoke

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.usefixtures("triton")


@pytest.fixture
def checkout(tmp_path):
    """A copy with nothing compiled, and a Python that has only NumPy and Triton."""
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (site,) = tmp_path.glob("bare/lib/*/site-packages")
    for name in ("numpy", "triton"):
        for folder in Path(importlib.import_module(name).__file__).parents[1].glob(f"{name}*"):
            (site / folder.name).symlink_to(folder)
    return tmp_path


def gpu_check(checkout, *flags):
    environment = {"PATH": os.environ["PATH"], "HOME": str(checkout), "PYTHON": str(checkout / "bare/bin/python")}
    result = subprocess.run(
        ["scripts/gpu-check", *flags], cwd=checkout, env=environment, capture_output=True, text=True
    )
    report = checkout / "gpu-check.json"
    return result, json.loads(report.read_text()) if report.exists() else None


def test_timings_run_from_a_bare_checkout(checkout):
    result, report = gpu_check(checkout, "--device", "interpreter", "--only", "timings")
    assert result.returncode == 0, result.stdout + result.stderr
    assert (report["passed"], report["kernels"]) == (True, kernel_digest())
    assert list(report["timings"]) == ["ceilings", "a prompt of 20", "replies, 1 at once", "replies, 2 at once"]
    assert "moe NVFP4 64x64" in result.stdout


def test_a_wrong_kernel_fails_its_checks_and_the_others_go_on(checkout):
    kernels = checkout / "src/leyden/backends/gpu/kernels/weights.py"
    source = kernels.read_text()
    source = source.replace("tl.float32) - 8", "tl.float32) - 7")  # Q4_0's offset
    source = source.replace("words << 8), tl.int16)", "words << 8), tl.no_such_type)")  # in Q8_0
    kernels.write_text(source)

    result, report = gpu_check(checkout, "--device", "interpreter", "--only", "embed")
    failed = {check["name"]: check["problem"] for check in report["checks"] if not check["passed"]}
    assert (result.returncode, report["passed"], len(report["checks"])) == (1, False, 8)
    assert set(failed) == {"embed Q4_0", "embed Q8_0"}
    assert "no_such_type" in failed["embed Q8_0"]
    assert report["kernels"] != kernel_digest()


def test_without_a_gpu_it_says_so(checkout):
    result, report = gpu_check(checkout)
    assert (result.returncode, report, len(result.stderr.splitlines())) == (1, None, 1)
    assert "GPU" in result.stderr


def test_selftest_reports_and_remembers(monkeypatch, tmp_path):
    monkeypatch.setenv("LEYDEN_HOME", str(tmp_path))
    monkeypatch.setattr(catalogue, "SHORT", dict.fromkeys(["rows", "rope"]))
    report = json.loads(invoke("selftest", "--device", "interpreter", "--json").stdout)
    assert {check["name"]: check["passed"] for check in report["checks"]} == {"rows": True, "rope": True}
    (verdict,) = tmp_path.glob("selftest/*.json")
    assert json.loads(verdict.read_text()).items() >= {"kernels": kernel_digest(), "failed": []}.items()


@pytest.mark.parametrize(
    ("flags", "words"), [(["--device", "cpu"], "GPU's kernels"), (["--compile", "sm_70"], "sm_80")]
)
def test_selftest_refuses_what_it_cannot_test(flags, words):
    with pytest.raises(LeydenError, match=words):
        invoke("selftest", *flags)
