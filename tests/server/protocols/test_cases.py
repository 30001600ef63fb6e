"""The shared cases of model output, recited by the parrot, through each protocol and its SDK."""

import json

import pytest

from tests.running import events


def through_chat(api, case, cue, stream):
    body = {"messages": [cue], "tools": case["tools"], "max_tokens": case["max_tokens"], "stream": stream}
    response = api.http.post("/v1/chat/completions", json=body | case["thinking"])
    if not stream:
        choice = response.json()["choices"][0]
        message, calls = choice["message"], [call["function"] for call in choice["message"].get("tool_calls", ())]
        return message.get("reasoning", ""), message["content"] or "", calls, choice["finish_reason"]
    choices = [chunk["choices"][0] for chunk in events(response.iter_lines())]
    pieces = [piece for choice in choices for piece in choice["delta"].get("tool_calls", ())]
    firsts = [piece for piece in pieces if "id" in piece or "name" in piece["function"]]
    assert [piece["index"] for piece in firsts] == list(range(len({piece["id"] for piece in firsts})))
    calls = [
        first["function"] | {"arguments": "".join(p["function"]["arguments"] for p in pieces if p["index"] == n)}
        for n, first in enumerate(firsts)
    ]
    if len(calls) > len(case["expect"]["tool_calls"]):  # the start of one that was cut off
        with pytest.raises(json.JSONDecodeError):
            json.loads(calls.pop()["arguments"])
    texts = ("".join(choice["delta"].get(key, "") for choice in choices) for key in ("reasoning_content", "content"))
    return *texts, calls, choices[-1]["finish_reason"]


def through_responses(api, case, cue, stream):
    tools = [{"type": "function"} | tool["function"] for tool in case["tools"]]
    body = {"model": "m", "input": [cue], "tools": tools, "max_output_tokens": case["max_tokens"]}
    answer = api.sdk.responses.create(**body, stream=stream, extra_body=case["thinking"])
    if stream:
        *others, last = answer
        answer = last.response
        assert [event.item for event in others if event.type == "response.output_item.done"] == answer.output
        assert "".join(e.delta for e in others if e.type == "response.output_text.delta") == answer.output_text
    reasoning = "".join(item.content[0].text for item in answer.output if item.type == "reasoning")
    calls = [dict(item) for item in answer.output if item.type == "function_call"]
    finish = "length" if answer.status == "incomplete" else "tool_calls" if calls else "stop"
    return reasoning, answer.output_text, calls, finish


def through_messages(api, case, cue, stream):
    functions = [tool["function"] for tool in case["tools"]]
    body = {"model": "m", "messages": [cue], "max_tokens": case["max_tokens"], "extra_body": case["thinking"]}
    body["tools"] = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
    if stream:
        with api.anthropic.messages.stream(**body) as streamed:
            answer = streamed.get_final_message()
    else:
        answer = api.anthropic.messages.create(**body)
    calls = [{"name": b.name, "arguments": json.dumps(b.input)} for b in answer.content if b.type == "tool_use"]
    if stream and answer.stop_reason == "max_tokens" and calls:  # the SDK keeps the start of one that was cut off
        calls.pop()
    texts = ("".join(getattr(b, kind) for b in answer.content if b.type == kind) for kind in ("thinking", "text"))
    return *texts, calls, {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}[answer.stop_reason]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", [through_chat, through_responses, through_messages])
def test_every_case(api, shared, protocol, stream):
    cases, scripts = (
        [json.loads(line) for line in (shared / name).read_text().splitlines()]
        for name in ("cases/model-output.jsonl", "models/parrot/scripts.jsonl")
    )
    assert len(cases) >= 25
    for case, script in zip(cases, scripts, strict=False):
        case["max_tokens"] = script.get("max_tokens", 500)
        case["thinking"] = {"chat_template_kwargs": {"enable_thinking": case["thinking"]}}
        reasoning, content, calls, finish = protocol(api, case, {"role": "user", "content": script["cue"]}, stream)
        calls = [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in calls]
        found = {
            "reasoning": reasoning.strip(),
            "content": content.strip(),
            "tool_calls": calls,
            "finish_reason": finish,
        }
        assert json.dumps(found) == json.dumps(case["expect"]), case["name"]
