"""`leyden serve` without a model, on three that were pulled and of which two fit."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from leyden import LLM, Sampling
from leyden.errors import LeydenError
from leyden.hub.downloaded import full_name
from leyden.runtimes.process import memory_of
from tests.hub.mock_hub import hub_of
from tests.running import events, invoke, leyden, server, wait_for

NAMES = ["owner/hybrid", "owner/llama", "owner/qwen3-5"]
MEMORY = "260MiB"


@pytest.fixture(scope="module")
def folders(hybrid, llama, qwen3_5):
    return dict(zip(NAMES, (hybrid, llama, qwen3_5), strict=True))


@pytest.fixture(scope="module")
def store(folders, tmp_path_factory):
    """A hub, and the environment of a user who has pulled all of its models but owner/toy."""
    home = tmp_path_factory.mktemp("home")

    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    with hub_of(files(folders[NAMES[0]])) as hub, pytest.MonkeyPatch.context() as patch:
        hub.others = {name: (str(n) * 40, files(folders[name])) for n, name in enumerate(NAMES)}
        hub.env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(home / "hub"), "HOME": str(home)}
        hub.env["OLLAMA_MODELS"] = str(home / "ollama")
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home / "hub"))
        patch.setenv("HOME", str(home))
        hub.paths = {name: Path(leyden("pull", name, env=hub.env, check=True).stdout.strip()) for name in NAMES}
        yield hub


@pytest.fixture(scope="module")
def pool(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    with server(None, folder / "log", "--memory", MEMORY, "--cache-dir", folder / "state", env=store.env) as running:
        yield running


def states(api):
    return {model["id"]: model["state"] for model in api.http.get("/status").json()["models"]}


def complete(api, model, prompt="a", **fields):
    return api.http.post("/v1/completions", json={"model": model, "prompt": prompt, "ignore_eos": True} | fields)


def engines(api):
    return psutil.Process(api.process.pid).children()


def test_it_lists_what_is_downloaded_and_loads_nothing(pool):
    cards = pool.sdk.models.list().data
    assert [(card.id, card.max_model_len) for card in cards] == [(name, 8192) for name in NAMES]
    assert pool.http.post("/tokenize", json={"model": NAMES[0], "prompt": "abc"}).json()["count"] == 3
    assert (set(states(pool).values()), engines(pool)) == ({"not loaded"}, [])


def test_two_clients_get_the_same_bits_as_from_each_model_alone(pool, folders):
    sampling = Sampling(seed=5, max_tokens=8, logprobs=0, ignore_eos=True)
    expected = {}
    for name, folder in folders.items():
        with LLM(folder) as llm:
            for prompt in "abc":
                expected[name, prompt] = [delta.logprob for delta in llm.complete(prompt * 70, sampling)]

    def client(offset):
        for turn in range(120):
            name, prompt = NAMES[(offset + turn // 20) % 3], "abc"[turn % 3]
            reply = complete(pool, name, prompt * 70, seed=5, max_tokens=8, logprobs=0).json()
            assert (reply["model"], reply["choices"][0]["logprobs"]["token_logprobs"]) == (name, expected[name, prompt])
            assert len(engines(pool)) <= 2

    def footprint():
        process = psutil.Process(pool.process.pid)
        return memory_of(process)[1], process.num_fds()

    for name in NAMES:
        assert complete(pool, name).is_success
    bytes_before, files_before = footprint()
    with ThreadPoolExecutor(2) as clients:
        list(clients.map(client, (0, 1)))
    bytes_after, files_after = footprint()
    assert pool.log.read_text().count("needs its memory") >= 5
    assert bytes_after < bytes_before + (8 << 20)
    assert files_after <= files_before + 2


def test_a_conversation_survives_a_swap(pool):
    def cached(model):
        return complete(pool, model, "swap " * 200).json()["timings"]["cached_tokens"]

    assert [cached(name) for name in NAMES] == [0, 0, 0]
    assert states(pool)[NAMES[0]] == "not loaded"
    assert cached(NAMES[0]) >= 960


def test_a_request_waits_for_running_replies_and_is_kept_alive_meanwhile(pool):
    def stream(model, tokens):
        body = {"model": model, "prompt": "a", "max_tokens": tokens, "ignore_eos": True, "stream": True}
        return pool.http.stream("POST", "/v1/completions", json=body)

    def running():
        return [reply for reply in pool.http.get("/status").json()["running"] if reply["reply_tokens"]]

    with stream(NAMES[0], 1000) as first, stream(NAMES[1], 1000) as second:
        wait_for(lambda: len(running()) == 2)
        held = engines(pool)
        for engine in held:
            engine.suspend()
        with stream(NAMES[2], 3) as third:
            waiting = events(third.iter_lines())
            assert next(waiting)["choices"][0]["text"] == ""
            assert states(pool)[NAMES[2]] == "waiting for memory"
            for engine in held:
                engine.resume()
            assert list(waiting)[-1]["choices"][0]["finish_reason"] == "length"
        for reply in (first, second):
            assert list(events(reply.iter_lines()))[-1]["choices"][0]["finish_reason"] == "length"


def test_a_crash_harms_no_other_model_and_the_next_request_loads_it_again(pool):
    assert complete(pool, NAMES[0]).is_success
    assert complete(pool, NAMES[1]).is_success
    newest = max(engines(pool), key=psutil.Process.create_time)
    newest.send_signal(signal.SIGKILL)
    wait_for(lambda: list(states(pool).values()).count("loaded") == 1)
    (other,) = wait_for(lambda: len(engines(pool)) == 1 and engines(pool))
    assert pool.http.get("/health").is_success
    assert all(complete(pool, name).is_success for name in NAMES[:2])
    assert other.is_running()


def test_a_damaged_model_is_refused_and_served_again_once_it_is_right(pool, store):
    weights = (store.paths[NAMES[2]] / "model.safetensors").resolve()
    for name in NAMES[:2]:
        complete(pool, name)
    right = weights.read_bytes()
    weights.chmod(0o644)
    weights.write_bytes(right[:-1] + bytes([right[-1] ^ 1]))
    try:
        assert "model.safetensors is altered" in complete(pool, NAMES[2]).json()["error"]["message"]
        assert [states(pool)[name] for name in NAMES[:2]] == ["loaded", "loaded"]
    finally:
        weights.write_bytes(right)
    assert complete(pool, NAMES[2]).is_success


def test_a_request_can_start_no_download_and_name_no_path(pool, store, folders):
    asked = len(store.requests)
    for name in ("owner/toy", "lightning", str(folders[NAMES[0]]), str(store.paths[NAMES[0]]), "../hub", "llama"):
        refusal = complete(pool, name)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (404, "model_not_found")
    for name in (None, "leyden"):
        assert "must name its model; this server has owner/hybrid" in complete(pool, name).json()["error"]["message"]
    assert len(store.requests) == asked


def test_the_metrics_of_all_models_are_one_document(pool):
    for name in NAMES[:2]:
        complete(pool, name)
    families = list(text_string_to_metric_families(pool.http.get("/metrics").text))
    (tokens,) = (family for family in families if family.name == "vllm:generation_tokens")
    assert set(NAMES[:2]) <= {sample.labels["model_name"] for sample in tokens.samples}


def test_chat_and_connect_take_a_part_of_a_name(pool):
    asked = invoke("chat", "--url", pool.url, "--model", "LLA", "--max-tokens", 3, "Hello")
    assert f"owner/llama at {pool.url}" in asked.stderr
    assert "AIDER_MODEL=openai/owner/qwen3-5" in invoke("connect", "aider", "--url", pool.url, "--model", "qwen").stdout
    with pytest.raises(LeydenError, match="several models, so choose one with --model: owner/hybrid"):
        invoke("chat", "--url", pool.url, "Hello")


def test_a_part_of_a_name_stands_for_a_downloaded_model(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [full_name(name) for name in ("HYB", "owner/hyb", "lightning", "x")] == [
        "owner/hybrid", "owner/hyb", "lightning", "x",
    ]  # fmt: skip
    (tmp_path / "llama").mkdir()
    assert full_name("llama") == "llama"
    with pytest.raises(LeydenError, match="several models' names: owner/hybrid, owner/llama, owner/qwen3-5"):
        full_name("own")


def test_an_idle_model_is_unloaded_and_a_new_one_needs_no_restart(store, tmp_path):
    env = store.env | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    with server(None, tmp_path / "log", "--unload-after", 1, env=env) as api:
        assert "this server has none" in complete(api, None).json()["error"]["message"]
        assert leyden("pull", "owner/toy", env=env).returncode == 0
        assert complete(api, "leyden").json()["model"] == "owner/toy"
        wait_for(lambda: not engines(api))
        assert "Unloaded owner/toy: it was idle" in wait_for(
            lambda: "idle" in api.log.read_text() and api.log.read_text()
        )
        assert complete(api, None).is_success
        (engine,) = engines(api)
    assert (api.process.returncode, engine.is_running()) == (0, False)


def test_a_model_that_cannot_fit_says_so(store, tmp_path):
    with server(None, tmp_path / "log", "--memory", "50MiB", env=store.env) as api:
        assert api.sdk.models.list().data == []
        assert "and this server has 50 MiB" in complete(api, NAMES[0]).json()["error"]["message"]


@pytest.mark.parametrize("line", ["--served-model-name m", "--drafter d", "model --memory 1GiB"])
def test_options_keep_to_their_kind_of_server(line):
    assert "MODEL" in invoke("serve", *line.split(), status=2).stderr
