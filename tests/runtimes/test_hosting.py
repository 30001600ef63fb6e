"""`up` and `down`, with real servers and the real router."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from leyden.errors import LeydenError
from leyden.lab.records.folder import RecordFolder
from leyden.lab.records.schema import Configuration
from leyden.runtimes import services
from leyden.runtimes.process import is_alive
from tests.hub.mock_hub import hub_of
from tests.running import command, events, invoke, leyden, wait_for

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LEYDEN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    yield tmp_path / "home"
    for service in services.services():
        service.stop()


def ps():
    return {service["name"]: service for service in json.loads(invoke("ps", "--json").stdout)}


def mock_as_vllm(**settings):
    """The tests' server, under vLLM's command line."""
    code = f"import runpy, sys; sys.argv[1:] = sys.argv[sys.argv.index('--port') + 1], {json.dumps(settings)!r}; "
    code += "runpy.run_module('tests.lab.mock', run_name='__main__')"
    return shlex.join([sys.executable, "-c", code])


def test_from_the_hub_to_a_guarded_endpoint_and_back(parrot, tmp_path, home):
    with hub_of({path.name: path.read_bytes() for path in parrot.iterdir()}) as hub:
        env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        result = leyden("up", "owner/toy", "--runtime", "leyden", "--port", 0, "--max-model-len", 1024, env=env)
    assert result.returncode == 0, result.stderr
    assert "Warning: answer" in result.stderr  # the parrot knows no capitals
    service = ps()["toy"]
    key_file, processes = Path(service["key_file"]), services.find("toy").members[0].processes()
    key = key_file.read_text().strip()
    assert (service["state"], key_file.stat().st_mode & 0o777) == ("ready", 0o600)
    asked = [httpx.get(f"{service['url']}/v1/models", headers={"x-api-key": k}, trust_env=False) for k in ("no", key)]
    assert [answer.status_code for answer in asked] == [401, 200]
    logged = (home / "services/toy/server.log").read_text()
    assert key not in " ".join(
        [result.stdout, result.stderr, logged, *(word for p in processes for word in p.cmdline())]
    )
    assert "Serving owner/toy at http://127.0.0.1:" in invoke("logs", "toy").stdout
    assert service["url"] in invoke("connect", "openai", "--name", "toy").stdout
    assert "is being served" in leyden("remove", "owner/toy", env=env).stderr
    with pytest.raises(LeydenError, match="toy is already ready"):
        invoke("up", parrot, "--name", "toy", "--runtime", "leyden")

    invoke("down", "toy")
    assert (ps()["toy"]["state"], any(map(is_alive, processes)), key_file.exists()) == ("stopped", False, True)
    (tmp_path / "hub/models--other--model").mkdir()
    assert leyden("down", "toy", "--purge", env=env).returncode == 0
    assert (ps(), list(home.glob("services/*"))) == ({}, [])
    assert [path.name for path in tmp_path.glob("hub/models--*")] == ["models--other--model"]


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (
            "sh -c 'echo \"ValueError: bad $VLLM_API_KEY\"; echo RuntimeError: see root cause above; exit 1'",
            r"status 1: ValueError: bad \[key\]$",
        ),
        ("sh -c 'echo loading; sleep 600 & wait'", "not ready after 1 s. Its log ends: loading"),
        (mock_as_vllm(faults=["ignores schema"]), "fails the guard's item json"),
        (mock_as_vllm(die_after=1), "status 3: CUDA error: out of memory"),
    ],
    ids=["exits", "hangs", "broken", "dies"],
)
def test_a_failed_start_names_its_cause_and_leaves_nothing(llama, home, program, words):
    with pytest.raises(LeydenError, match=words):
        invoke(
            "up",
            llama,
            "--recipe",
            "vllm/cpu",
            "--program",
            program,
            "--port",
            0,
            "--timeout",
            1 if "sleep" in program else 60,
        )
    assert list(home.glob("services/*")) == []
    assert not [p for p in psutil.Process().children(recursive=True) if is_alive(p) and str(llama) in p.cmdline()]


def test_a_taken_port(llama):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(LeydenError, match="already in use"):
        invoke("up", llama, "--runtime", "leyden", "--port", taken.getsockname()[1])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_start_that_is_cut_short_can_be_cleared(llama, how):
    flags = ["--recipe", "vllm/cpu", "--program", "sh -c 'sleep 600'", "--port", 0, "--name", "s"]
    with subprocess.Popen(command("up", llama, *flags), stderr=subprocess.DEVNULL) as starting:
        server = psutil.Process(wait_for(lambda: ps().get("s", {}).get("members"))[0]["pid"])
        starting.send_signal(how)
    if how == signal.SIGKILL:
        assert ps()["s"]["state"] == "unguarded"
        invoke("down", "s", "--purge")
    assert (ps(), is_alive(server)) == ({}, False)


def test_down_spares_a_process_that_has_a_members_old_id(llama):
    invoke("up", llama, "--recipe", "vllm/cpu", "--program", mock_as_vllm(), "--port", 0, "--name", "s", "--no-guard")
    service = services.find("s")
    real = service.model_copy(deep=True)
    service.members[0].leader.since_boot -= 1
    service.members[0].children = []
    service.save()
    invoke("down", "s")
    spared = real.members[0].leader.process()
    real.stop()
    assert spared


def converse(url, key, salt):
    """Interleaved conversations. Gives the cached tokens, and the bits of every reply."""
    histories = {n: [{"role": "system", "content": f"{n} " + "Be brief. " * 40}] for n in range(16)}
    cached, bits = 0, []
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=60, trust_env=False) as http:
        for turn in range(3):
            for n, messages in histories.items():
                messages.append({"role": "user", "content": f"Turn {turn}. Hello!"})
                body = {
                    "model": "m",
                    "messages": messages,
                    "max_tokens": 6,
                    "seed": 1,
                    "logprobs": True,
                    "cache_salt": salt,
                }
                reply = (
                    http.post("/v1/chat/completions", json=body, headers={"x-session-id": f"s{n}"})
                    .raise_for_status()
                    .json()
                )
                cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                bits.append([token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]])
                messages.append({"role": "assistant", "content": "Hi."})
    return cached, bits


def check_that_no_worker_can_be_added(router, key):
    ports = [one.laddr.port for one in psutil.Process(router["pid"]).net_connections() if one.status == "LISTEN"]
    assert ports == [httpx.URL(router["url"]).port]
    with httpx.Client(base_url=router["url"], trust_env=False) as http:
        for path in ("/workers", "/add_worker", "/remove_worker"):
            given = {"params": {"url": router["url"]}, "json": {"url": router["url"]}}
            assert http.post(path, **given).status_code == 401
            assert http.post(path, **given, headers={"x-api-key": key}).status_code == 404
        assert http.get("/v1/models", headers={"x-api-key": key, "Origin": "https://page.example"}).status_code == 403


def check_that_a_chain_of_responses_stays(url, key):
    """Only the replica that gave a response has stored it."""
    with httpx.Client(base_url=url, headers={"x-api-key": key}, timeout=60, trust_env=False) as http:
        previous = None
        for turn in range(12):
            body = {"input": f"Turn {turn}.", "previous_response_id": previous, "max_output_tokens": 2, "stream": True}
            *_, last = events(http.post("/v1/responses", json=body).raise_for_status().iter_lines())
            previous = last["response"]["id"]


def test_replicas_share_the_work_keep_their_caches_and_cover_for_each_other(tiny_nvfp4):
    flags = ["--runtime", "leyden", "--replicas", 2, "--served-model-name", "m", "--port", 0, "--no-guard"]
    invoke("up", tiny_nvfp4, *flags)
    service = ps()["m"]
    key, (first, second, router) = Path(service["key_file"]).read_text().strip(), service["members"]
    assert (
        httpx.post(f"{router['url']}/v1/completions", json={"model": "m", "prompt": "a"}, trust_env=False).status_code
        == 401
    )
    check_that_no_worker_can_be_added(router, key)
    check_that_a_chain_of_responses_stays(router["url"], key)
    hits, bits = converse(router["url"], key, "routed")
    for replica in (first, second):
        text = httpx.get(f"{replica['url']}/metrics", headers={"x-api-key": key}, trust_env=False).text
        assert 'vllm:generation_tokens_total{model_name="m"} 0.0' not in text
        assert "vllm:generation_tokens_total" in text
    alone, same = converse(first["url"], key, "alone")
    assert (hits >= 0.95 * alone > 1000, bits) == (True, same)
    assert '"x-session-id"' in invoke("connect", "codex", "--name", "m").stdout

    flags = [
        "--replicas",
        0,
        "--worker",
        second["url"],
        "--api-key-file",
        service["key_file"],
        "--port",
        0,
        "--no-guard",
    ]
    invoke("up", "m", "--name", "remote", *flags)
    os.killpg(first["pid"], signal.SIGKILL)
    assert converse(router["url"], key, "after")[1] == bits
    assert (ps()["m"]["state"], converse(ps()["remote"]["url"], key, "after")[1]) == ("degraded", bits)


def test_a_plan_names_recipes(llama, tmp_path):
    arm = (
        f'[[arm]]\nrecipe = "vllm/cpu"\nmodel = "{llama}"\nprogram = {json.dumps(mock_as_vllm())}\nspeculate = "off"\n'
    )
    (tmp_path / "p.toml").write_text(
        f'starts = 1\ncheck.only = "answer"\n{arm}[[workload]]\nkind = "depth"\nquick = true\n'
    )
    found = json.loads(invoke("compare", tmp_path / "p.toml", "-o", tmp_path / "lab", "--json").stdout)
    assert [(run["arm"], run["outcome"]) for run in found["runs"]] == [("vllm/cpu", "ok")] * 2
    assert "--enforce-eager" in RecordFolder(tmp_path / "lab").all(Configuration)[0].command
