"""A wheel, built from the last commit through a git URL and by clang, runs by itself outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

from tests.checkpoint import ggufs
from tests.conftest import program, unavailable
from tests.running import leyden

ROOT = Path(__file__).resolve().parents[1]


def test_a_wheel_gives_the_same_answers_on_the_newest_dependencies(smollm, parrot, hybrid, tmp_path):
    if not (ROOT / ".git").exists():
        unavailable("this is not a git checkout")

    def run(*command, cwd=tmp_path, **variables):
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=os.environ | variables)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}", CXX=program("clang++"))
    run("venv/bin/pip", "install", "--no-compile", *tmp_path.glob("leyden-*.whl"))
    installed = run("venv/bin/pip", "freeze")
    assert "tokenizers==0." in installed
    assert "torch" not in installed
    for model in (smollm, parrot, ggufs.write(tmp_path / "toy.gguf", *ggufs.convert(hybrid))):
        arguments = ["chat", model, "Hello!", "--seed", "1", "--max-tokens", "40"]
        assert run("venv/bin/leyden", *arguments) == leyden(*arguments).stdout != "\n"

    (kernels,) = tmp_path.glob("venv/lib/*/site-packages/leyden/backends/cpu/_kernels*.so")
    pins = ["tests/backends/cpu/bits/test_ops.py", "-q", "-p", "no:cacheprovider"]
    run(sys.executable, "-m", "pytest", *pins, cwd=ROOT, LEYDEN_TEST_KERNELS=str(kernels))
