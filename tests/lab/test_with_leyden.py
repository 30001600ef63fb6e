"""The commands, against a real server and real clients."""

import json
import re
import signal
import subprocess
import sys

import anthropic
import httpx
import openai
import pytest

from leyden.lab.records.folder import RecordFolder
from leyden.lab.records.schema import Run
from tests.running import command, leyden, server, wait_for

WEATHER = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


@pytest.fixture(scope="module")
def api(parrot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with server(parrot, folder / "log", "--api-key-file", folder / "key", "--max-model-len", 2048) as running:
        running.key_file, running.key = folder / "key", (folder / "key").read_text().strip()
        yield running


def test_check(api):
    result = leyden("check", f"{api.url}/v1", "--api-key-file", api.key_file, "--json", "--max-tokens", 200)
    found = json.loads(result.stdout)
    items = {item["name"]: item for item in found["items"]}
    failures = {name: item["blames"] for name, item in items.items() if item["status"] != "pass"}
    assert failures == {"answer": "model", "recall": "model"}, items  # the parrot knows only its scripts
    assert (result.returncode, found["passed"], found["runtime"]["name"]) == (1, False, "leyden")
    assert "the counting route, the token ids" in items["usage"]["cause"]
    assert "text and logprobs" in items["repeat-loaded"]["cause"]


def test_bench_sends_prompts_of_the_very_length(api, tmp_path):
    flags = ["--concurrency", "1,2", "--prompt-tokens", 333, "--output-tokens", 9, "--set", "waves=2"]
    found = json.loads(
        leyden("bench", api.url, "--api-key-file", api.key_file, "-o", tmp_path, "--json", *flags).stdout
    )
    assert (found["requests"], found["errors"], [cell["concurrency"] for cell in found["cells"]]) == (6, 0, [1, 2])
    assert (found["prompt_tokens"]["min"], found["prompt_tokens"]["max"], found["output_tokens"]["p99"]) == (
        333,
        333,
        9,
    )
    assert api.key not in "".join(path.read_text() for path in tmp_path.glob("*.json"))


def test_an_agents_traffic_is_recorded_and_replayed(api, tmp_path):
    trace, log = tmp_path / "trace.jsonl", tmp_path / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(command("record", api.url, "-o", trace, "--port", 0), stderr=file) as proxy,
    ):
        try:
            url = wait_for(lambda: re.search(r"agent at (\S+)", log.read_text()))[1]
            sdk, claude = (
                openai.OpenAI(base_url=f"{url}/v1", api_key=api.key),
                anthropic.Anthropic(base_url=url, api_key=api.key),
            )
            messages = [
                {"role": "system", "content": f"KEY={api.key}"},
                {"role": "user", "content": "What is the weather in Porto?"},
            ]
            asked = {"model": "m", "tools": [{"type": "function", "function": WEATHER}]}
            first = sdk.chat.completions.create(messages=messages, **asked)
            call, result = first.choices[0].message, '{"sky": "clear", "celsius": 18}'
            messages += [call, {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": result}]
            chunks = list(
                sdk.chat.completions.create(
                    messages=messages, stream=True, stream_options={"include_usage": True}, **asked
                )
            )
            response = list(sdk.responses.create(model="m", input="Hello!", stream=True))[-1].response
            with claude.messages.stream(
                model="m", max_tokens=99, messages=[{"role": "user", "content": "Hello!"}]
            ) as stream:
                message = stream.get_final_message()
            assert httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401
            assert httpx.get(f"{url}/health", headers={"Host": "evil.example"}, trust_env=False).status_code == 403
            wait_for(lambda: "Saved request 4" in log.read_text())
        finally:
            proxy.send_signal(signal.SIGINT)
    written = [
        first.usage.completion_tokens,
        chunks[-1].usage.completion_tokens,
        response.usage.output_tokens,
        message.usage.output_tokens,
    ]
    lines = list(map(json.loads, trace.read_text().splitlines()))
    assert (proxy.returncode, api.key in trace.read_text(), trace.stat().st_mode & 0o777) == (0, False, 0o600)
    assert [line["output_length"] for line in lines] == written
    assert [line["session_id"] == lines[0]["session_id"] for line in lines] == [True, True, False, False]

    flags = ["--api-key-file", api.key_file, "--trace", trace, "--concurrency", 1, "-o", tmp_path, "--json"]
    found = json.loads(leyden("bench", api.url, *flags).stdout)
    requests = RecordFolder(tmp_path).all(Run)[0].cells[0].requests
    assert [request.output_tokens for request in requests] == written
    assert all(r.ttft_ms <= r.ttfo_ms and r.prompt_tokens > r.cached_tokens and r.gaps_ms for r in requests)
    assert requests[1].cached_tokens > 0.9 * requests[0].prompt_tokens
    assert 0 < found["ttft_ms"]["p50"] <= found["ttft_ms"]["p99"]


def test_tau2_is_driven_without_a_key_in_its_command(api, tmp_path):
    """A stand-in that writes what the program does; docs/status.md says what has run for real."""
    program = tmp_path / "tau2"
    program.write_text(f"""#!{sys.executable}
import json, os, pathlib, sys
if "--help" not in sys.argv:
    assert os.environ["HOSTED_VLLM_API_KEY"] not in " ".join(sys.argv)
    flags = dict(zip(sys.argv[2::2], sys.argv[3::2]))
    assert json.loads(flags["--agent-llm-args"])["api_base"] == "{api.url}/v1" and flags["--user-llm"] == "big"
    runs = [dict(task_id=task, reward_info=dict(reward=r)) for task, r in [(0, 1), (0, 0), (1, 0)]]
    pathlib.Path(flags["--save-to"] + ".json").write_text(json.dumps(dict(simulations=runs)))
""")
    program.chmod(0o755)
    flags = ["-w", "tau2", "--set", f"program={program}", "--set", "user_model=big", "-o", tmp_path, "--json"]
    assert json.loads(leyden("bench", api.url, "--api-key-file", api.key_file, *flags).stdout)["reward"] == 0.25
