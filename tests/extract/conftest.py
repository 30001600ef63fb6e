import json
import subprocess

import pytest

from leyden.runtimes.process import free_ports
from tests.conftest import program
from tests.extract.model import Reader
from tests.lab.virtual import serving
from tests.running import answers, invoke, wait_for


@pytest.fixture(scope="session")
def temporal():
    port, http, metrics = map(str, free_ports(3))
    command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port]
    command += ["--http-port", http, "--metrics-port", metrics]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: answers(f"http://127.0.0.1:{http}/api/v1/namespaces/default/workflow-count"))
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def reader(served):
    model = Reader(cache=0)
    model.url = served(serving(model.application()))
    return model


@pytest.fixture
def extract(reader, temporal, tmp_path):
    (tmp_path / "docs").mkdir()

    def run(*flags, output="out"):
        arguments = ["extract", tmp_path / "docs", "-o", tmp_path / output, "--url", reader.url, "--temporal", temporal]
        return json.loads(invoke(*arguments, "--json", *flags).stdout)

    return run
