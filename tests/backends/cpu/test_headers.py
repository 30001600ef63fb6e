"""Each header of the matrix products compiles with nothing before it but a tier's primitives."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import unavailable

CSRC = Path(__file__).resolve().parents[3] / "csrc"
HEADERS = {path.name for path in CSRC.glob("matmul/*.h")} - {"paired.h"}  # that one needs Arm's primitives


@pytest.mark.parametrize("header", sorted(HEADERS))
def test_a_header_stands_alone(header, tmp_path):
    if not shutil.which("c++"):
        unavailable("there is no C++ compiler")
    (tmp_path / "tiers").mkdir()
    (tmp_path / "tiers/all.h").write_text(f'#include "matmul/{header}"\n')  # found before the real one
    tier = CSRC / "tiers/portable.cpp"
    command = ["c++", "-std=c++20", "-fsyntax-only", "-I", tmp_path, "-I", CSRC, tier]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
