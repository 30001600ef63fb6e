import json
import socket

import psutil
import pytest

from tests.running import engine_of, leyden, server, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}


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
            (["--port", 0, "--host", "0.0.0.0"], "needs --api-key-file"),
            (["--port", 0, "--max-model-len", 9000], "8,192"),
        ):
            result = leyden("serve", hybrid, *flags)
            assert (result.returncode, result.stderr.count("\n")) == (1, 1)
            assert words in result.stderr


def cached_tokens_and_logprobs(api, messages):
    body = {"messages": messages, "seed": 1, "max_tokens": 5, "logprobs": True}
    answer = api.http.post("/v1/chat/completions", json=body).json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"][0]["logprobs"]


@pytest.mark.parametrize("ending", ["kill -9", "SIGTERM"])
def test_state_survives_a_restart(hybrid, tmp_path, ending):
    messages, flags = [{"role": "user", "content": "word " * 200}], ["--cache-dir", tmp_path / "state"]
    with server(hybrid, tmp_path / "log", *flags) as api:
        nothing, cold = cached_tokens_and_logprobs(api, messages)
        if ending == "kill -9":
            wait_for(lambda: len(list((tmp_path / "state").glob("*.state"))) >= 2)  # the prompt's, and the reply's
            engine_of(api).kill()
            api.process.kill()
        else:  # never idle, so that only the exit can save
            with api.http.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": 3000}) as response:
                lines = response.iter_lines()
                next(lines)
                messages = [{"role": "user", "content": "else " * 200}]
                nothing, cold = cached_tokens_and_logprobs(api, messages)
                api.process.terminate()
    with server(hybrid, tmp_path / "log", *flags) as api:
        assert (nothing, cached_tokens_and_logprobs(api, messages)) == (0, (1009, cold))
