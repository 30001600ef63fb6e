"""Responses and Messages, through their SDKs."""

import json
import re

import anthropic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.running import events, server
from tests.server.scripts import (
    ANSWER,
    ASK,
    GREETING,
    HELLO,
    LEGS,
    PARAMETERS,
    RESULT,
    RIDDLE,
    SOLUTION,
    THOUGHT,
    TOOLS,
    TOTAL,
    WEATHER,
)  # fmt: skip

FUNCTION = {"type": "function"} | WEATHER
TOOL = {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": PARAMETERS}
CALL = {"id": "c", "function": {"name": "get_weather", "arguments": '{"city": "Porto"}'}}
HISTORY = [ASK, {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [CALL]}, RESULT]


def assert_same_prompt(api, salt, tokens, messages):
    """A chat that hits all but the last token of as long a prompt, alone under its salt, is that prompt."""
    body = {"messages": messages, "tools": TOOLS, "cache_salt": salt, "max_tokens": 1}
    usage = api.http.post("/v1/chat/completions", json=body).json()["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (tokens, tokens - 1)


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_sdk_finishes_a_tool_loop_on_responses(api, stream):
    def create(items):
        body = {"model": "m", "input": items, "tools": [FUNCTION], "extra_body": {"cache_salt": f"loop {stream}"}}
        if not stream:
            return api.sdk.responses.create(**body)
        with api.sdk.responses.stream(**body) as streamed:
            return streamed.get_final_response()

    thought, call = create([ASK]).output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == (
        THOUGHT,
        "get_weather",
        {"city": "Porto"},
    )
    answer = create(
        [ASK, thought, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT["content"]}]
    )
    assert (answer.output_text, answer.status) == (ANSWER, "completed")
    assert 0 < answer.usage.output_tokens_details.reasoning_tokens < answer.usage.output_tokens
    assert_same_prompt(api, f"loop {stream}", answer.usage.input_tokens, HISTORY)


@pytest.mark.parametrize(("stream", "display"), [(False, "summarized"), (True, "summarized"), (True, "omitted")])
def test_the_anthropic_sdk_finishes_a_tool_loop(api, stream, display):
    salt = f"messages {stream} {display}"
    body = {"model": "m", "tools": [TOOL], "thinking": {"type": "adaptive", "display": display}}

    def create(messages):
        request = body | {"messages": messages, "max_tokens": 500, "extra_body": {"cache_salt": salt}}
        if not stream:
            return api.anthropic.messages.create(**request)
        with api.anthropic.messages.stream(**request) as streamed:
            return streamed.get_final_message()

    first = create([ASK])
    thought, call = first.content
    assert (call.name, call.input, first.stop_reason) == ("get_weather", {"city": "Porto"}, "tool_use")
    assert thought.thinking == ("" if display == "omitted" else THOUGHT)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": RESULT["content"]}]}
    messages = [ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    answer = create(messages)
    assert (answer.content[-1].text, answer.stop_reason) == (ANSWER, "end_turn")
    tokens = api.anthropic.messages.count_tokens(**body, messages=messages).input_tokens
    assert tokens == answer.usage.input_tokens + answer.usage.cache_read_input_tokens > 2 * answer.usage.input_tokens
    assert_same_prompt(api, salt, tokens, HISTORY)


@pytest.mark.parametrize("cue", [ASK, HELLO])
def test_every_event_fits_the_types_of_its_sdk(api, cue):
    body = {"input": [cue], "tools": [FUNCTION], "stream": True}
    sent = list(events(api.http.post("/v1/responses", json=body).iter_lines()))
    assert [TypeAdapter(ResponseStreamEvent).validate_python(e).sequence_number for e in sent] == list(range(len(sent)))
    assert Response.model_validate(sent[-1]["response"]).status == "completed"

    body = {"messages": [cue], "tools": [TOOL], "stream": True}
    sent = events(api.http.post("/v1/messages", json=body).iter_lines())
    order = " ".join(TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(e).type for e in sent)
    blocks = "( content_block_start( content_block_delta)+ content_block_stop){2}"
    assert re.fullmatch(f"message_start{blocks} message_delta message_stop", order)


def test_leading_instructions_join_and_a_later_one_keeps_its_place(api):
    one, two, late = ({"role": "developer", "content": [{"type": "input_text", "text": text}]} for text in "ABC")
    said = {"role": "assistant", "content": GREETING}
    body = {
        "instructions": "I",
        "input": [one, two, HELLO, said, late, ASK],
        "tools": [FUNCTION],
        "cache_salt": "joined",
    }
    tokens = api.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"]
    system = [{"role": "system", "content": text} for text in ("I\n\nA\n\nB", "C")]
    assert_same_prompt(api, "joined", tokens, [system[0], HELLO, said, system[1], ASK])


def test_a_namespace_is_mapped_both_ways_and_a_hosted_tool_is_skipped(api):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "sky", "description": "", "tools": [FUNCTION]}]
    body = {"model": "m", "tools": tools, "extra_body": {"cache_salt": "namespace"}}
    output = api.sdk.responses.create(**body, input=[ASK]).output
    assert (output[-1].name, output[-1].namespace) == ("get_weather", "sky")
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": RESULT["content"]}
    answer = api.sdk.responses.create(**body, input=[ASK, *output, result])
    assert_same_prompt(api, "namespace", answer.usage.input_tokens, HISTORY)
    assert "'web_search' run on their vendor's servers" in api.log.read_text()


def test_tools_of_one_name_are_told_apart_by_their_namespace(api):
    now = {"type": "function", "name": "now"}
    tools = [{"type": "namespace", "name": name, "description": "", "tools": [now]} for name in ("clock", "sky")]
    call = api.sdk.responses.create(
        model="m", input=[HELLO], tools=tools, tool_choice=now | {"namespace": "sky"}
    ).output[-1]
    assert (call.name, call.namespace, call.arguments) == ("now", "sky", "{}")


def test_a_custom_tool_gets_raw_input(api):
    body = {"model": "m", "tools": [{"type": "custom", "name": "get_weather"}]}
    *others, last = api.sdk.responses.create(**body, input=[ASK], stream=True)
    call = last.response.output[-1]
    assert (call.type, call.input) == ("custom_tool_call", "Porto")
    assert "".join(e.delta for e in others if e.type == "response.custom_tool_call_input.delta") == "Porto"
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": RESULT["content"]}
    assert api.sdk.responses.create(**body, input=[ASK, *last.response.output, result]).output_text == ANSWER


def test_thinking_stops_formats_and_choices_in_each_spelling(api):
    def message(cue, **body):
        return api.anthropic.messages.create(model="m", max_tokens=300, messages=[cue], **body)

    assert [block.text for block in message(HELLO, thinking={"type": "disabled"}).content] == [GREETING]
    brief = message(RIDDLE, thinking={"type": "enabled", "budget_tokens": 5})
    assert (brief.content[0].thinking, brief.content[1].text) == ("Let me take this slowly", SOLUTION)
    stopped = message(HELLO, stop_sequences=["help"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "help")
    bare = {"name": "now", "input_schema": {"type": "object", "properties": {}}}
    assert message(HELLO, tools=[TOOL, bare], tool_choice={"type": "tool", "name": "now"}).content[-1].name == "now"
    format = {"type": "json_schema", "schema": TOTAL}
    for text in (
        message(LEGS, output_config={"format": format}).content[-1].text,
        api.sdk.responses.create(model="m", input=[LEGS], text={"format": format | {"name": "t"}}).output_text,
    ):
        assert re.fullmatch(r'\{"total":\d+\}', text)
    assert len(api.sdk.responses.create(model="m", input="Hello!", reasoning={"effort": "none"}).output) == 1


@pytest.fixture(scope="module")
def narrow(hybrid, tmp_path_factory):
    with server(hybrid, tmp_path_factory.mktemp("log") / "log", "--max-num-seqs", 1) as running:
        yield running


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_overflow_is_one_error_in_every_protocol(narrow, route):
    messages = [{"role": "user", "content": "a" * 9000}]
    response = narrow.http.post(f"/v1/{route}", json={"messages": messages, "input": messages, "stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["code"]) == (
        400,
        "invalid_request_error",
        "context_length_exceeded",
    )
    assert error["message"].startswith("prompt is too long: 9019 tokens > 8191 maximum")
    assert (response.json().get("type") == "error") == (route == "messages")


def test_a_long_wait_is_filled_with_real_events(narrow):
    def first_events(route, count, **fields):
        body = {"messages": [HELLO], "input": [HELLO], "stream": True} | fields
        with narrow.http.stream("POST", f"/v1/{route}", json=body) as response:
            sent = events(response.iter_lines())
            return [next(sent) for _ in range(count)]

    endless = {"prompt": "a", "n": 100, "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with narrow.http.stream("POST", "/v1/completions", json=endless) as busy:
        lines = busy.iter_lines()
        next(lines)
        (choice,) = first_events("chat/completions", 2, logprobs=True)[1]["choices"]
        assert (choice["delta"], choice["logprobs"]) == ({"content": ""}, {"content": []})
        assert first_events("responses", 3)[2]["type"] == "response.in_progress"
        kinds = [event["type"] for event in first_events("messages", 4)]
        assert kinds == ["message_start", "ping", "content_block_start", "content_block_delta"]
