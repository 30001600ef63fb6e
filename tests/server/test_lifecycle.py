import json
import socket

import psutil

from tests.running import leyden, server, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}


def engine_of(api):
    (engine,) = psutil.Process(api.process.pid).children()
    return engine


def test_a_dead_engine_fails_its_requests_and_the_server(hybrid, tmp_path):
    with server(hybrid, tmp_path / "log") as api:
        with api.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            engine_of(api).kill()
            *_, error, done = lines
        assert "signal 9" in json.loads(error.removeprefix("data: "))["error"]["message"]
        assert done == "data: [DONE]"
        assert api.process.wait(30) == 1


def test_sigterm_lets_running_replies_finish(hybrid, tmp_path):
    with server(hybrid, tmp_path / "log") as api:
        engine = engine_of(api)
        with api.http.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": 2000}) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            api.process.terminate()
            assert len(list(lines)) == 2000
        assert api.process.wait(30) == 0
        assert not engine.is_running()


def test_the_engine_does_not_outlive_a_killed_server(hybrid, tmp_path):
    with server(hybrid, tmp_path / "log") as api:
        engine = engine_of(api)
        api.process.kill()
        assert wait_for(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)


def test_a_start_that_cannot_work_ends_in_one_sentence(hybrid):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in (
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--port", 0, "--host", "0.0.0.0"], "not a loopback address"),
            (["--port", 0, "--max-model-len", 9000], "8,192"),
        ):
            result = leyden("serve", hybrid, *flags)
            assert (result.returncode, result.stderr.count("\n")) == (1, 1)
            assert words in result.stderr
