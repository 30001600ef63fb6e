"""Against stand-ins for RAPL's files and for NVML."""

import pynvml
import pytest
from pytest import approx

from leyden.lab.analysis.metrics import summary
from leyden.lab.workloads import Sweep
from leyden.runtimes import energy
from tests.lab.mock import Mock

SWEEP = Sweep(concurrency=1, waves=4, prompt_tokens=30, output_tokens=5, warmup=0)


class Drawing(Mock):
    """A request takes 3 J in the package, whose counter wraps at 10, and 20 J on the GPU."""

    def script(self, *given):
        self.counter.write_text(str(len(self.bodies) * 3_000_000 % 10_000_000))
        return super().script(*given)


@pytest.fixture
def mock(tmp_path, monkeypatch):
    for zone, name in {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core"}.items():
        (tmp_path / zone).mkdir()
        for file, text in {"name": name, "energy_uj": "0", "max_energy_range_uj": "10000000"}.items():
            (tmp_path / zone / file).write_text(text)
    mock = Drawing(wait=9)
    mock.counter = tmp_path / "intel-rapl:0/energy_uj"
    monkeypatch.setattr(energy, "_POWERCAP", tmp_path)
    monkeypatch.setattr(energy, "gpu_handles", lambda: [0])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: 20_000 * len(mock.bodies))
    return mock


def test_energy_for_each_token(measured, mock):
    figures = summary(*measured(mock, SWEEP).cells)
    assert (figures["cpu_joules_per_token"], figures["gpu_joules_per_token"]) == approx((3 / 5, 20 / 5))


def test_a_counter_that_fails_or_stands_still_gives_no_figure(measured, mock, monkeypatch, tmp_path):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    mock.counter = tmp_path / "elsewhere"
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", unsupported)
    assert [name for name in summary(*measured(mock, SWEEP).cells) if "joules" in name] == []


def test_a_server_elsewhere_gets_none_of_this_machines_energy(measured, mock, monkeypatch):
    monkeypatch.setattr("leyden.lab.runs.is_loopback", lambda _: False)
    assert measured(mock, SWEEP).cells[0].energy_j == {}
