"""One client misbehaves, and a bystander is served throughout. Deadlines are shortened, but none is timed."""

import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from leyden.engine.process import client
from leyden.errors import OverloadedError
from leyden.server.admission import Admission
from leyden.server.door import connections, intake
from tests.running import engine_of, events, metrics, server, wait_for
from tests.server.faults.calls import unfinished_replies
from tests.server.scripts import HELLO

SHORT_DEADLINES = """
from leyden.engine.process import client
from leyden.server.door import connections, intake, listening
connections.HEADER_SECONDS = connections.SEND_SECONDS = intake.BODY_SECONDS = client.SILENT_SECONDS = 3
listening.DRAIN_SECONDS = 1
"""
FEW_FILES = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
FOUR_PLACES = ["--max-num-seqs", 4, "--max-queue", 0, "--threads", 1]
ENDLESS = {"max_tokens": 200_000, "ignore_eos": True, "stream": True}


def test_the_real_deadlines_are_within_what_is_promised():
    assert max(connections.HEADER_SECONDS, connections.SEND_SECONDS, intake.BODY_SECONDS) < 30
    assert client.SILENT_SECONDS < 60


@pytest.fixture(scope="module")
def api(parrot, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "log"
    with server(parrot, log, *FOUR_PLACES, first=SHORT_DEADLINES + FEW_FILES) as running:
        yield running


@contextmanager
def bystander(api, **fields):
    """Sends one request after another, each on a new connection. All must be answered."""
    statuses, leave = [], threading.Event()

    def keep_asking():
        with httpx.Client(base_url=api.url, timeout=60, trust_env=False, headers={"Connection": "close"}) as http:
            while not leave.wait(0.05):
                statuses.append(
                    http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | fields).status_code
                )

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            wait_for(lambda: statuses or asking.done())
            yield statuses
            served = len(statuses)
            wait_for(lambda: len(statuses) > served or asking.done())
        finally:
            leave.set()
        asking.result()
    assert set(statuses) == {200}


def connected(api):
    line = socket.socket()
    line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    line.settimeout(60)
    line.connect(("127.0.0.1", api.http.base_url.port))
    return line


def begun(api, size, start=b"", path="/v1/completions"):
    line = connected(api)
    line.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode() + start)
    return line


def posted(api, body):
    data = json.dumps(body).encode()
    return begun(api, len(data), data)


def is_closed(line):
    with suppress(ConnectionError):
        while line.recv(1 << 16):
            pass
    return True


def test_a_client_that_never_reads_loses_its_places(api):
    closings = api.log.read_text().count("has read nothing")
    with bystander(api), posted(api, ENDLESS | {"prompt": "a", "n": 3, "logprobs": 20}):
        wait_for(lambda: api.log.read_text().count("has read nothing") > closings)
    wait_for(lambda: unfinished_replies(api) == 0)


def test_replies_that_the_engine_has_finished_hold_no_places_however_long_they_lie_unread(parrot, tmp_path):
    # With no deadline: closing the connection would cancel the replies on a slow machine, and free the places anyway.
    patient = "from leyden.server.door import connections\nconnections.SEND_SECONDS = float('inf')"
    with (
        server(parrot, tmp_path / "log", *FOUR_PLACES, first=patient) as api,
        posted(api, ENDLESS | {"prompt": "a", "n": 4, "logprobs": 20, "max_tokens": 150}),
    ):
        wait_for(lambda: metrics(api)["vllm:request_success_total"] == 4)
        assert api.http.post("/v1/completions", json={"prompt": "a", "n": 4}).status_code == 200


def test_a_slow_reader_is_not_cut_off(api):
    body = ENDLESS | {"prompt": "a", "logprobs": 20, "max_tokens": 1000}
    with posted(api, body) as line:
        received = b""
        while b"[DONE]" not in received[-100:]:
            piece = line.recv(1 << 16)
            assert piece
            received += piece
            threading.Event().wait(len(piece) / 150_000)


def test_silent_connections_neither_use_up_the_files_nor_flood_the_log(api):
    lines_before = api.log.read_text().count("WARNING")
    with bystander(api), ExitStack() as stack:
        lines = [stack.enter_context(connected(api)) for _ in range(600)]
        lines[-1].sendall(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
        assert all(map(is_closed, lines))
    assert api.log.read_text().count("WARNING") - lines_before <= 20
    assert "Too many open files" not in api.log.read_text()


def test_stalled_uploads_hold_little_memory_and_time_out(api):
    process, chunk = psutil.Process(api.process.pid), b" " * (30 << 20)
    before = peak = process.memory_info().rss
    with bystander(api, user="a" * 300_000), ExitStack() as stack:
        lines = []
        for _ in range(20):
            lines.append(stack.enter_context(begun(api, 32 << 20)))
            with suppress(ConnectionError):
                lines[-1].sendall(chunk)
            peak = max(peak, process.memory_info().rss)
        small = stack.enter_context(begun(api, 100, b"{", "/v1/messages"))
        assert small.recv(1000).startswith(b"HTTP/1.1 408")
        assert all(map(is_closed, lines))
    assert peak - before < 200 << 20


def test_slow_schemas_hold_up_neither_a_plain_request_nor_a_quick_schema(parrot, tmp_path):
    def send_slow(number):
        properties = {f"p{n}": {"type": "number", "minimum": n, "maximum": 1e9 + number} for n in range(6000)}
        body = {"prompt": "a", "max_tokens": 1, "json_schema": {"properties": properties}}
        return httpx.post(f"{api.url}/v1/completions", json=body, timeout=120, trust_env=False)

    def slow_job():
        forks = [fork for lane in psutil.Process(api.process.pid).children() for fork in lane.children()]
        with suppress(psutil.NoSuchProcess):
            return next((fork for fork in forks if fork.nice() > psutil.Process().nice()), None)

    shorter = "from leyden.chat.grammars import limited\nlimited._slow._seconds = 0.4"
    with server(parrot, tmp_path / "log", "--threads", 1, first=shorter) as api, ThreadPoolExecutor(9) as pool:
        slow = [pool.submit(send_slow, number) for number in range(9)]
        held = wait_for(slow_job)
        held.suspend()  # so that it is certain that nothing below waited for it
        try:
            with bystander(api):
                body = {"prompt": "a", "json_schema": {"const": 7}}
                assert api.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "7"
            assert not any(request.done() for request in slow)
        finally:
            held.resume()
        assert all("seconds to compile" in request.result().json()["error"]["message"] for request in slow)


def test_health_fails_over_a_stopped_engine_and_never_over_a_busy_or_idle_one(api):
    def health():
        return api.http.get("/health").status_code

    def watch(seconds):
        for _ in range(seconds * 10):
            assert health() == 200
            threading.Event().wait(0.1)

    watch(4)
    with bystander(api), posted(api, {"prompt": [5] * 200_000}):
        watch(4)
    engine_of(api).suspend()
    try:
        wait_for(lambda: health() == 503)
        refused = api.http.post("/v1/messages", json={"messages": [HELLO], "stream": True})
        assert (refused.status_code, "no progress" in refused.json()["error"]["message"]) == (503, True)
    finally:
        engine_of(api).resume()
    wait_for(lambda: health() == 200)


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]], ids=["in time", "hurried"])
def test_requests_that_a_shutdown_cuts_off_get_their_protocols_error(parrot, tmp_path, signals):
    def send(route, stream):
        body = ENDLESS | {"messages": [HELLO], "input": [HELLO], "stream": stream}
        response = httpx.post(f"{api.url}/v1/{route}", json=body, timeout=60, trust_env=False)
        return response.status_code, list(events(response.iter_lines()))[-1] if stream else response.json()

    first = "from leyden.server.door import listening\nlistening.DRAIN_SECONDS = 3" if len(signals) == 1 else ""
    with server(parrot, tmp_path / "log", "--threads", 1, first=first) as api, ThreadPoolExecutor(7) as pool:
        routes = ("chat/completions", "responses", "messages")
        cut = {(route, stream): pool.submit(send, route, stream) for route in routes for stream in (False, True)}
        wait_for(lambda: unfinished_replies(api) == 6)
        data = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
        with begun(api, 100, b"{") as stalled, begun(api, len(data), data[:1]) as last_in:
            metrics(api)  # by which time both have been accepted
            api.process.send_signal(signals[0])
            wait_for(
                lambda: not any(one.status == "LISTEN" for one in psutil.Process(api.process.pid).net_connections())
            )
            last_in.sendall(data[1:])
            assert last_in.recv(1000).startswith(b"HTTP/1.1 200")
            for number in signals[1:]:
                api.process.send_signal(number)
            assert stalled.recv(1000).startswith(b"HTTP/1.1 503")
        for (route, stream), request in cut.items():
            status, last = request.result()
            assert status == (200 if stream else 503)
            assert last.get("response", last)["error"]["message"] == "The server is shutting down."
            assert (last.get("type") == "error") == (route == "messages")
        assert api.process.wait(60) == 0
    assert not re.search("ERROR", api.log.read_text())


def test_a_key_that_fills_the_queue_does_not_shut_out_another():
    admission = Admission(2)
    with admission.places(2, "ana"), admission.places(1, "bo"):
        for key in ("ana", "bo"):
            with pytest.raises(OverloadedError), admission.places(1, key):
                pass
    assert admission.admitted == 0
