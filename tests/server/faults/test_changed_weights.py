"""Weights stay mapped, so a write to their file changes the model under a running server."""

import json
import shutil

import pytest

from leyden import LLM, Sampling
from tests.running import server, wait_for
from tests.server.faults import model_files
from tests.server.faults.calls import complete, streaming
from tests.server.faults.model_files import FORMS, copy_model
from tests.server.scripts import TOTAL

PROMPT = "word " * 60
ASK = {"prompt": PROMPT, "max_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def logprobs(answer):
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def cold_logprobs(folder, prompt=PROMPT, count=5):
    sampling = Sampling(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    return [delta.logprob for delta in LLM(folder).complete(prompt, sampling)]


def assert_refuses(api, file):
    response = api.http.post("/v1/completions", json=ASK)
    assert response.status_code >= 500
    assert f"{file.name} was changed" in response.json()["error"]["message"]
    assert api.http.get("/health").status_code == 503
    assert api.process.poll() is None


def test_an_idle_server_refuses_to_answer_from_weights_that_were_copied_over(hybrid, tmp_path):
    file = copy_model(hybrid, tmp_path / "model", "gguf")
    with server(file, tmp_path / "log") as api:
        complete(api, **ASK)
        model_files.copy_over(file)
        assert_refuses(api, file)


@pytest.mark.parametrize(
    ("form", "overwrite"), [("safetensors", model_files.begin_to_copy_over), ("gguf", model_files.write_in_place)]
)
def test_a_stream_ends_in_an_error_before_any_wrong_token(hybrid, tmp_path, form, overwrite):
    file = copy_model(hybrid, tmp_path / "model", form)
    original = shutil.copytree(file.parent, tmp_path / "original")
    with server(file.parent, tmp_path / "log") as api, streaming(api, **ASK | {"max_tokens": 7000}) as stream:
        assert stream.goes_on()
        overwrite(file)
        wait_for(lambda: stream.ended)
        assert f"{file.name} was changed" in str(stream.error)
        assert_refuses(api, file)
    received = [logprob for choice in stream.choices for logprob in choice["logprobs"]["token_logprobs"]]
    assert received == cold_logprobs(original, count=len(received))


def test_nothing_wrong_outlives_a_restart_with_the_right_file(hybrid, tmp_path):
    file = copy_model(hybrid, tmp_path / "model", "safetensors")
    flags = ["--cache-dir", tmp_path / "state"]
    later = PROMPT + "else " * 60
    with server(file.parent, tmp_path / "log", *flags) as api:
        complete(api, **ASK)
        wait_for(lambda: len(list((tmp_path / "state").glob("*.state"))) >= 2)  # the prompt's, and the reply's
        model_files.write_and_put_the_time_back(file)
        response = api.http.post("/v1/completions", json=ASK | {"prompt": later})
        assert response.is_success == api.http.get("/health").is_success
    overwritten = cold_logprobs(file.parent, later)
    shutil.copy2(hybrid / file.name, file)  # with its time, so that saved state is taken to be its own
    with server(file.parent, tmp_path / "log", *flags) as api:
        assert logprobs(complete(api, **ASK | {"prompt": later})) == cold_logprobs(hybrid, later)
        assert complete(api, **ASK)["timings"]["cached_tokens"] > 0
    assert response.is_server_error or logprobs(response.json()) == overwritten


@pytest.mark.parametrize("form", FORMS)
def test_a_model_that_is_moved_replaced_or_deleted_keeps_working(hybrid, tmp_path, form):
    file = copy_model(hybrid, tmp_path / "model", form)
    expected = cold_logprobs(file.parent)
    with server(file.parent, tmp_path / "log") as api:
        for change in model_files.HARMLESS:
            file = change(file) or file
            assert logprobs(complete(api, **ASK, cache_salt=change.__name__)) == expected
            answer = complete(api, prompt="a", max_tokens=30, structured_outputs={"json": TOTAL})
            assert json.loads(answer["choices"][0]["text"]).keys() == {"total"}
            assert api.http.get("/health").status_code == 200
