"""Speculation through HTTP, on the parrot, whose predictor was taught some wrong guesses in its story."""

import json

import pytest

from tests.running import events, metrics, server
from tests.server.scripts import ASK, LEGS, RIDDLE, TOOLS, TOTAL

STORY = {"messages": [{"role": "user", "content": "Tell me a story."}], "reasoning_effort": "none"}


@pytest.fixture(scope="module")
def servers(parrot, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with server(parrot, logs / "off", "--speculate", "off") as off, server(parrot, logs / "3", "--speculate", 3) as on:
        yield off, on


def both(servers, body):
    """The counts of accepted and rejected drafts, after checking that drafts changed nothing else."""
    body = body | {"seed": 0, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    plain, drafted = (api.http.post("/v1/chat/completions", json=body).json() for api in servers)
    for answer in (plain, drafted):
        for call in answer["choices"][0]["message"].get("tool_calls", ()):
            del call["id"]
    assert drafted["choices"] == plain["choices"]
    assert drafted["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
    details = [answer["usage"]["completion_tokens_details"] for answer in (plain, drafted)]
    none, counts = ([one[f"{kind}_prediction_tokens"] for kind in ("accepted", "rejected")] for one in details)
    assert none == [0, 0]
    return counts


def test_the_story_has_drafts_accepted_and_rejected(servers):
    before = metrics(servers[1])
    accepted, rejected = both(servers, STORY)
    assert 190 < accepted < 215  # with transformers, 203 of 273
    assert 55 < rejected < 85
    after = metrics(servers[1])
    names = ("vllm:spec_decode_num_accepted_tokens_total", "vllm:spec_decode_num_draft_tokens_total")
    assert [after[name] - before[name] for name in names] == [accepted, accepted + rejected]


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [LEGS], "structured_outputs": {"json": TOTAL}},
        {"messages": [LEGS], "structured_outputs": {"json": TOTAL, "disable_any_whitespace": False}},
        {"messages": [ASK], "tools": TOOLS, "tool_choice": "required"},
        *({"messages": [RIDDLE], "thinking_token_budget": budget} for budget in (5, 6, 7, 8)),
        STORY | {"stop": ["gulls"], "frequency_penalty": 1},
        STORY | {"max_tokens": 11},
    ],
)
def test_drafts_cross_tags_budgets_and_stops_without_a_trace(servers, body):
    assert both(servers, body)[0] > 0


def test_a_step_that_ends_a_call_loses_nothing_in_a_stream(servers):
    body = {"messages": [ASK], "tools": TOOLS, "stream": True}
    chunks = events(servers[1].http.post("/v1/chat/completions", json=body).iter_lines())
    pieces = [call["function"]["arguments"] for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", ())]
    assert json.loads("".join(pieces)) == {"city": "Porto"}
