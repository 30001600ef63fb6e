"""kill -9, of each part in turn."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from leyden.extract.durable.database import open_database
from leyden.runtimes.process import free_port, is_alive
from tests.conftest import program
from tests.running import answers, command, invoke, wait_for

SECTIONS = 24


class Stage:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.document = folder / "a.md"
        self.document.write_text("".join(f"# {n}\nRule {n} must hold. It is old.\n" for n in range(SECTIONS)))

    def start(self, arguments, log="log"):
        file = self.stack.enter_context((self.folder / log).open("a"))
        process = subprocess.Popen(arguments, stdout=file, stderr=file, cwd=Path(__file__).parents[3])
        self.stack.callback(lambda: (process.terminate(), process.wait()))
        return process

    def model(self, port):
        process = self.start([sys.executable, "-m", "tests.extract.model", str(port), self.folder])
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/v1/models"))
        return process

    def let_through(self, count):
        (self.folder / "gate").write_text(str(count))

    def calls(self):
        return (
            list(map(json.loads, (self.folder / "calls").read_text().splitlines()))
            if (self.folder / "calls").exists()
            else []
        )

    def count(self, event):
        return [name for name, _ in self.calls()].count(event)

    def answered(self):
        if not (path := self.folder / "out/extraction.sqlite").exists():
            return []
        with open_database(path) as database:
            return [answer for _, answer in database.results() if not answer.error]

    def run_until(self, count):
        """Then that many are answered, and others are under way."""
        self.let_through(count)
        wait_for(lambda: len(self.answered()) == count < len({text for _, text in self.calls()}))

    def check(self, reader, temporal):
        events = self.calls()
        for n, (event, text) in enumerate(events):
            assert event != "done" or ["asked", text] not in events[n:]
        invoke("extract", self.document, "-o", self.folder / "calm", "--url", reader.url, "--temporal", temporal)
        calm = (self.folder / "calm/facts.jsonl").read_text()
        assert ((self.folder / "out/facts.jsonl").read_text(), calm.count("\n")) == (calm, 2 * SECTIONS)


@pytest.fixture
def stage(tmp_path):
    program("temporal")
    with ExitStack() as stack:
        yield Stage(tmp_path, stack)


def child(process, word):
    return next((p for p in psutil.Process(process.pid).children() if is_alive(p) and word in p.cmdline()), None)


def test_the_worker_the_model_and_temporal_are_killed_mid_run(stage, reader, temporal):
    stage.let_through(0)
    model = stage.model(port := free_port())
    arguments = command("extract", stage.document, "-o", stage.folder / "out", "--url", f"127.0.0.1:{port}")
    arguments += ["--concurrency", "3", "--heartbeat", "2"]
    run = stage.start(arguments)
    stage.run_until(5)
    orphan = child(run, "start-dev")
    run.kill()
    run.wait()
    wait_for(lambda: stage.count("asked") == stage.count("done") + stage.count("dropped"))
    run = stage.start(arguments)
    stage.run_until(10)
    assert not is_alive(orphan)

    model.kill()
    model.wait()
    stage.model(port)
    stage.run_until(15)

    child(run, "start-dev").kill()
    stage.let_through(99)  # those under way end while there is no Temporal to tell
    assert run.wait(120) == 0, (stage.folder / "log").read_text()
    assert "The Temporal server is started again" in (stage.folder / "log").read_text()
    stage.check(reader, temporal)


def test_two_workers_share_a_run_and_one_is_killed(stage, reader, temporal):
    stage.let_through(0)
    stage.model(port := free_port())
    shared = ["--temporal", temporal, "--task-queue", stage.folder.name]
    workers = [
        stage.start(command("worker", *shared, "--url", f"127.0.0.1:{port}", "--concurrency", 2)) for _ in range(2)
    ]
    flags = ["--no-worker", "--model", "m", "--constrain", "--heartbeat", 2]
    run = stage.start(command("extract", stage.document, "-o", stage.folder / "out", *shared, *flags))
    wait_for(lambda: len(stage.calls()) == 4)
    stage.let_through(8)
    wait_for(lambda: stage.count("asked") == 12)  # so all eight have been reported
    workers[0].kill()
    wait_for(lambda: stage.count("dropped") >= 2)
    stage.let_through(99)
    assert run.wait(120) == 0, (stage.folder / "log").read_text()
    assert {answer.worker.partition("@")[0] for answer in stage.answered()} == {str(worker.pid) for worker in workers}
    stage.check(reader, temporal)


def test_leyden_is_started_again_and_an_interruption_stops_everything(stage, parrot):
    arguments = command("extract", stage.document, "--model", parrot, "--max-tokens", 40, "--concurrency", 1, "-o")
    run = stage.start([*arguments, stage.folder / "out"])
    wait_for(stage.answered)
    child(run, "serve").kill()
    count = len(stage.answered())
    wait_for(lambda: len(stage.answered()) > count + 1)
    servers = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(signal.SIGINT)
    assert (run.wait(60), any(map(is_alive, servers))) in ((130, False), (0, False))
    assert stage.start([*arguments, stage.folder / "out"]).wait(120) == 0
    assert stage.start([*arguments[:-3], "-o", stage.folder / "calm"]).wait(120) == 0
    replies = [
        [json.loads(line)["reply"] for line in (stage.folder / name / "sections.jsonl").open()]
        for name in ("out", "calm")
    ]
    assert replies[0] == replies[1]
    assert all(reply.startswith('{"facts":[') for reply in replies[0])
