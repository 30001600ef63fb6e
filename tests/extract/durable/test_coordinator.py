import asyncio
import shutil
from pathlib import Path

from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter

from leyden.extract.durable.coordinator import plan_digest
from leyden.extract.durable.database import open_database
from leyden.extract.tasks import WorkflowInput

STORED = Path(__file__).parents[1] / "version-1"


def test_a_workflow_that_version_1_started_is_recognised_as_the_same_run(tmp_path):
    history = WorkflowHistory.from_json("stored", (STORED / "history.json").read_text())
    started = history.events[0].workflow_execution_started_event_attributes
    payloads = [*started.input.payloads, started.memo.fields["plan"]]
    given, digest = asyncio.run(DataConverter.default.decode(payloads, [WorkflowInput, str]))
    with open_database(Path(shutil.copy(STORED / "extraction.sqlite", tmp_path))) as database:
        assert plan_digest(given, database.task_keys()) == digest
