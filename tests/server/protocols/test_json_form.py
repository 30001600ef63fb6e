"""A random model, with a template that opens no thinking and has JSON calls. Grammars and biases make it write."""

import json
import shutil

import pytest

from tests.chat.tagged import JSON_TEMPLATE, write_tagged
from tests.running import server
from tests.server.scripts import HELLO

ARGUMENTS = {"city": 'São "Paulo"', "days": [2]}
PROPERTIES = {"city": {"const": ARGUMENTS["city"]}, "days": {"const": ARGUMENTS["days"]}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
FUNCTION = {"name": "sky", "parameters": SCHEMA}
REFUSAL = "{% if language is defined %}{{ raise_exception('There is one language.') }}{% endif %}"


@pytest.fixture(scope="module")
def api(hybrid, tmp_path_factory):
    folder = write_tagged(shutil.copytree(hybrid, tmp_path_factory.mktemp("json") / "m"), REFUSAL + JSON_TEMPLATE)
    with server(folder, folder.parent / "log") as running:
        yield running


def biased(api, biases, **fields):
    ids = {text: api.http.post("/tokenize", json={"prompt": text}).json()["tokens"][0] for text in biases}
    return {"logit_bias": {ids[text]: bias for text, bias in biases.items()}, "seed": 0} | fields


def test_each_sdk_streams_thinking_up_to_its_budget_and_then_the_named_call(api):
    # The tag comes first, and then its penalty leaves the letter ahead.
    extra = biased(api, {"<think>": 100, "x": 70}, thinking_token_budget=1, temperature=0, repetition_penalty=2)
    body = {"model": "m", "extra_body": extra}
    tool, choice = {"type": "function", "function": FUNCTION}, {"type": "function", "function": {"name": "sky"}}
    with api.sdk.chat.completions.stream(**body, messages=[HELLO], tools=[tool], tool_choice=choice) as stream:
        (said,) = stream.get_final_completion().choices
    (call,) = said.message.tool_calls
    assert (said.message.reasoning, said.finish_reason) == ("x", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("sky", ARGUMENTS)

    tool, choice = {"type": "function"} | FUNCTION, {"type": "function", "name": "sky"}
    with api.sdk.responses.stream(**body, input=[HELLO], tools=[tool], tool_choice=choice) as stream:
        thought, call = stream.get_final_response().output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("x", "sky", ARGUMENTS)

    body |= {"tools": [{"name": "sky", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "sky"}}
    with api.anthropic.messages.stream(**body, messages=[HELLO], max_tokens=200) as stream:
        thought, call = stream.get_final_message().content
    assert (thought.thinking, call.name, call.input) == ("x", "sky", ARGUMENTS)


def test_parallel_calls_go_on_to_the_limit_and_the_cut_one_is_not_listed(api):
    tools, extra = [{"type": "function", "function": FUNCTION}], biased(api, {"<tool_call>": 100})
    (said,) = api.sdk.chat.completions.create(
        model="m", messages=[HELLO], tools=tools, tool_choice="required", reasoning_effort="none", max_tokens=180,
        extra_body=extra,
    ).choices  # fmt: skip
    assert [json.loads(call.function.arguments) for call in said.message.tool_calls] == [ARGUMENTS] * 2
    assert (said.finish_reason, said.message.content) == ("length", None)


def test_a_custom_tool_gets_its_input_without_escapes(api):
    extra = biased(api, {"\\": 100})
    events = api.sdk.responses.create(
        model="m", input=[HELLO], tools=[{"type": "custom", "name": "sky"}], tool_choice="required",
        reasoning={"effort": "none"}, max_output_tokens=60, stream=True, extra_body=extra,
    )  # fmt: skip
    assert {event.delta for event in events if event.type == "response.custom_tool_call_input.delta"} == {"\\"}


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_a_templates_refusal_of_its_settings_is_a_400(api, route):
    body = {"messages": [HELLO], "input": [HELLO], "stream": True, "chat_template_kwargs": {"language": "pt"}}
    response = api.http.post(f"/v1/{route}", json=body)
    expected = "The model's chat template refused this conversation: There is one language."
    assert (response.status_code, response.json()["error"]["message"]) == (400, expected)
