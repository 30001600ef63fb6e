import asyncio

from leyden.lab.arms import Arm
from leyden.lab.records.folder import RecordFolder
from leyden.lab.runs import run_arm
from leyden.lab.workloads import Sweep
from tests.lab.mock import Mock
from tests.lab.virtual import serving

SMALL = {"prompt_tokens": 200, "output_tokens": 21}


def test_processes_share_a_cell(tmp_path):
    mock = Mock(wait=0.5, cache=0)

    async def main():
        async with serving(mock.application()) as url:
            sweep = Sweep(concurrency=5, waves=2, warmup=0, **SMALL)
            return await run_arm(Arm(name="a", url=url), RecordFolder(tmp_path), [sweep], processes=2)

    (cell,) = asyncio.run(main()).cells
    assert (cell.processes, mock.most_running, sorted(r.session for r in cell.requests)) == (2, 5, list(range(10)))
    assert all(r.ttft_ms >= 500 and r.output_tokens == 21 for r in cell.requests)
