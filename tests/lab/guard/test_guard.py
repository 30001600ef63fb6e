import pytest

from leyden.client.http import Client
from leyden.client.runtime import identify
from leyden.client.target import Target
from leyden.lab.guard import ITEMS, GuardSettings, guard
from leyden.progress import Progress
from tests.lab.mock import BAD_ENDS, Mock
from tests.lab.virtual import in_virtual_time, serving


def findings(only=None, patience=60, depth=None, **mock):
    async def main():
        server = Mock(**{"prefill": 1e-4, "decode": 0.01} | mock)
        async with serving(server.application()) as url, Client(Target(url, "m")) as client:
            await client.generate({"prompt": "Hello"}, "/v1/completions")
            settings = GuardSettings(only=only, patience=patience, depth=depth, max_tokens=64)
            return await guard(client, await identify(client), settings, Progress())

    return {item.name: item for item in in_virtual_time(main())}


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llama.cpp", "ollama", "lmstudio"])
def test_a_sound_server_passes_everything(dialect):
    items = findings(dialect=dialect)
    assert {name: item.status for name, item in items.items()} == dict.fromkeys(ITEMS, "pass"), items
    assert 3300 < items["recall"].facts["depth"] < 4096
    assert items["context"].facts["limit"] == 4096


@pytest.mark.parametrize(
    ("fault", "name", "blames", "words"),
    [
        ("wrong answer", "answer", "model", "'Lyon'"),
        ("endless thinking", "answer", "model", "while still thinking"),
        ("500", "answer", "server", "500: broken"),
        ("ignores schema", "json", "server", "A frog is green"),
        ("extra field", "json", "server", "does not fit"),
        ("call as text", "tools", "server", "came as text"),
        ("no call", "tools", "model", "0 calls"),
        ("loose json", "tools", "server", "not strict JSON"),
        ("call ends in stop", "tools", "server", "finish_reason stop"),
        ("leaks thinking", "tools", "server", "Thinking is in the answer"),
        ("ignores result", "tools", "model", "No idea"),
        ("miscounts prompt", "usage", "server", "prompt_tokens as 8; by the counting route it is 7"),
        ("miscounts reply", "usage", "server", "completion_tokens as 6; by the limit it is 5"),
        ("miscounts total", "usage", "server", "total_tokens as 13; by their sum it is 12"),
        ("no usage", "usage", "server", "no usage"),
        ("cuts streams", "usage", "server", "ended before the reply did"),
        ("truncates", "context", "server", "silently cut to 4,095"),
        ("shorter context", "context", "server", "states 4,096 tokens, but refuses prompts over about 2,0"),
        ("overflow is 500", "context", "server", "500: too long"),
        ("forgets", "recall", "model", "It was recalled from 49"),
        ("only repeats hit", "cache", "server", "though an exact repeat"),
        ("changes cached", "repeat-cached", "server", "went on 'x w11x"),
        ("logprobs move", "repeat-cached", "server", "logprobs moved by up to 1e-06"),
        ("changes loaded", "repeat-loaded", "server", "Beside 4 other requests"),
    ],
)
def test_each_fault_fails_its_item(fault, name, blames, words):
    item = findings([name], faults=[fault])[name]
    assert (item.status, item.blames) == ("fail", blames), item
    assert words in item.cause
    assert item.hint


def test_a_server_that_cuts_prompts_below_its_stated_context_loses_the_code():
    items = findings(["context", "recall"], dialect="ollama", faults=["truncates", "shorter context"])
    assert "cut to 2,047" in items["context"].cause
    assert (items["recall"].status, items["recall"].blames) == ("fail", "server")


def test_what_is_refused_is_not_supported():
    items = findings(faults=["refuses tools", "refuses schema"], cache=0)
    assert [name for name in ITEMS if items[name].status == "not supported"] == [
        "json",
        "tools",
        "cache",
        "repeat-cached",
    ]
    assert "--enable-auto-tool-choice" in items["tools"].hint


@pytest.mark.parametrize(("cache", "granularity"), [(1, 1), (16, 16), (2128, 2128), ("states", None)])
def test_the_grain_of_the_cache(cache, granularity):
    assert findings(["cache"], cache=cache, context=8192)["cache"].facts["granularity"] == granularity


def test_a_limit_that_is_not_stated_is_found():
    item = findings(["context"], dialect="unknown", context=3000)["context"]
    assert item.facts["limit"] == pytest.approx(3000, rel=0.02)


def test_patience_bounds_the_depth_and_says_so():
    slow = {"prefill": 0.01, "context": 65536, "patience": 20}
    item = findings(["recall"], **slow)["recall"]
    assert 512 < item.facts["depth"] < 2000
    assert "--depth 65536" in item.cause
    assert findings(["recall"], depth=9000, **slow)["recall"].facts["depth"] == pytest.approx(9000, abs=32)


@pytest.mark.parametrize("end", BAD_ENDS)
def test_a_bad_end_is_the_servers_fault(end):
    assert {(item.status, item.blames) for item in findings(bad_end=end).values()} == {("fail", "server")}
