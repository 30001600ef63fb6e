import pytest

from leyden.lab.arms import Arm
from leyden.lab.records.folder import RecordFolder
from leyden.lab.runs import run_arm
from tests.lab.virtual import in_virtual_time, serving


@pytest.fixture(autouse=True)
def no_readings(monkeypatch):
    """They are taken by the real clock."""
    monkeypatch.setattr("leyden.lab.runs.readings", dict)


@pytest.fixture
def measured(tmp_path):
    def measure(mock, *workloads, **arm):
        async def main():
            async with serving(mock.application()) as url:
                return await run_arm(Arm(name="a", url=url, **arm), RecordFolder(tmp_path / "lab"), workloads)

        return in_virtual_time(main())

    return measure
