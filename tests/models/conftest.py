import pytest

from leyden.backends.cpu.backend import CpuBackend


@pytest.fixture
def float_arithmetic(monkeypatch):
    """No rounding of BF16 weights or their inputs, which would flip some choices of a random router."""
    matrix = CpuBackend.matrix
    monkeypatch.setattr(CpuBackend, "matrix", lambda self, weight, exact=False: matrix(self, weight, exact=True))
