"""Ways to run Leyden from a test."""

import json
import operator
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from itertools import takewhile
from types import SimpleNamespace

import anthropic
import httpx
import numpy as np
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from leyden.backends.base import PAGE_TOKENS, Segment
from leyden.cli import app
from leyden.engine.loading import LoadedModel
from leyden.engine.process.client import WORKER
from leyden.engine.types import EngineOptions


def logits(folder, tokens, chunks=None, **options):
    """The logits of every position, with the tokens fed in chunks of the given sizes."""
    runner = LoadedModel(folder, EngineOptions(**options))
    pages, parts, position = range(-(-len(tokens) // PAGE_TOKENS)), [], 0
    for count in chunks or [len(tokens)]:
        segment = Segment(count, position, 0, pages)
        hidden = runner.forward(tokens[position : position + count], runner.ops.batch([segment]))
        parts.append(runner.ops.fetch(runner.logits(hidden, range(count))))
        position += count
    return np.concatenate(parts)


def common_length(first, second):
    return sum(takewhile(bool, map(operator.eq, first, second)))


def command(*arguments):
    return [sys.executable, "-m", "leyden", *map(str, arguments)]


def leyden(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


def invoke(*arguments, status=0):
    """A command in this process. What `leyden` would print as its last words is raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


@contextmanager
def server(folder, log, *flags, first="", env=None):
    """Without a folder, of all models. `first` is Python that runs before the command, as to shorten a deadline."""
    with log.open("w") as file:
        model = [folder, "--served-model-name", "m"] if folder else []
        arguments = command("serve", *model, "--port", 0, *flags)
        if first:
            arguments[1:3] = ["-c", f"{first}\nfrom leyden.cli import main\nmain()"]
        process = subprocess.Popen(arguments, stderr=file, env=env)
    try:
        found = wait_for(lambda: re.search(r"http://\S+", log.read_text()) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        with (
            httpx.Client(base_url=found[0], timeout=120, trust_env=False) as http,
            openai.OpenAI(base_url=found[0] + "/v1", api_key="none", max_retries=0) as sdk,
            anthropic.Anthropic(base_url=found[0], api_key="none", max_retries=0) as claude,
        ):
            yield SimpleNamespace(url=found[0], http=http, sdk=sdk, anthropic=claude, process=process, log=log)
    finally:
        process.terminate()
        process.wait(90)
    assert not re.search("Traceback|nanobind: leaked", log.read_text())


def events(lines):
    """The JSON events of a stream."""
    return (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {"))


def metrics(api):
    """Each sample's value, summed over its labels."""
    values = Counter()
    for family in text_string_to_metric_families(api.http.get("/metrics").text):
        for sample in family.samples:
            values[sample.name] += sample.value
    return dict(values)


def engine_of(api):
    (engine,) = (p for p in psutil.Process(api.process.pid).children() if WORKER in p.cmdline())
    return engine
