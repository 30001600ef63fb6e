"""Other requests of the kinds that real clients send."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leyden.server.door.access import Caller
from leyden.server.fields import parse_body
from leyden.server.protocols.responses.store import Store
from leyden.server.protocols.tokenize import TokenizeFields
from tests.running import events
from tests.server.protocols.asking import CHAT, MESSAGES, RESPONSES, ROUTES, ask, scripted, translated
from tests.server.scripts import ANSWER, ASK, GREETING, HELLO, LEGS, RESULT, RIDDLE, SOLUTION, THOUGHT, TOOLS, TOTAL

each_route = pytest.mark.parametrize("route", ROUTES)
PICTURE = "data:image/png;base64,AAAA"
MEDIA = [
    ("an image", {"type": "image_url", "image_url": {"url": PICTURE}}),
    ("an image", {"type": "input_image", "image_url": PICTURE}),
    ("an image", {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}),
    ("audio", {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
    ("a file", {"type": "file", "file": {"filename": "a.pdf", "file_data": "AAAA"}}),
    ("a file", {"type": "input_file", "file_id": "f"}),
    ("a file", {"type": "document", "source": {"type": "url", "url": "https://example.org/a.pdf"}}),
]
CALLING = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "get_weather", "arguments": "{}"}}]}
SAID = {"role": "assistant", "content": "I see."}


@pytest.fixture(scope="module")
def shown(parrot):
    with scripted(parrot) as running:
        yield running


def chat(api, route, *messages, stream=False, **fields):
    return ask(api, route, translated({"messages": messages} | fields, CHAT, route), stream)


@each_route
@pytest.mark.parametrize(("medium", "part"), MEDIA)
def test_media_is_refused_only_in_a_message_that_has_just_been_written(shown, route, medium, part):
    content = [{"type": "text", "text": "Look."}, part]
    looked = {"role": "user", "content": content}
    place = {CHAT: "messages.2.content", RESPONSES: "input.2", MESSAGES: "messages.2"}[route]
    sentence = f"{place}: only text is supported, and this holds {medium} (of the type {part['type']!r})."
    assert chat(shown, route, HELLO, SAID, looked).error == sentence
    result = {"role": "tool", "tool_call_id": "c", "content": content}
    for history in ([looked, SAID, HELLO], [looked, HELLO], [ASK, CALLING, result], [looked, CALLING, result]):
        assert f"a note replaces {medium}" in chat(shown, route, *history).warnings
        assert f"Look.\n[Left out: {medium}." in shown.engine.prompt


@each_route
@pytest.mark.parametrize(
    "part",
    [
        {"type": "search_result", "source": "s", "title": "T", "content": [{"type": "text", "text": "FOUND"}]},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "FOUND"}]}},
        {"type": "input_file", "file_data": "data:text/plain;base64," + base64.b64encode(b"FOUND").decode()},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "FOUND"}},
        {"type": "web_search_tool_result", "content": [{"type": "web_search_result", "title": "FOUND", "url": "u"}]},
        {"type": "resource", "resource": {"uri": "u", "text": "FOUND"}},
        {"type": "compaction", "content": "FOUND"},
        {"type": "FOUND", "data": 1},
    ],
    ids=lambda part: part["type"],
)
def test_what_a_part_says_reaches_the_model_in_any_role(shown, route, part):
    for role in ("system", "user", "assistant", "tool"):
        answer = chat(shown, route, ASK, CALLING, {"role": role, "tool_call_id": "c", "content": [part]}, SAID, HELLO)
        assert (answer.error, "FOUND" in shown.engine.prompt) == ("", True)


def test_other_vendors_items_do_not_strand_a_response(shown):
    items = [
        HELLO,
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "q"}},
        {"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "c", "output": "a.txt"},
        {"type": "compaction", "encrypted_content": "gAAAA"},
        HELLO,
    ]
    answer = ask(shown, RESPONSES, {"input": items})
    assert all(f"input.{number}: " in answer.warnings for number in (1, 2, 5))
    assert all(part in shown.engine.prompt for part in ("<function=local_shell>", '["ls"]', "a.txt"))


@given(st.lists(st.sampled_from(["\ud83d", "\ude42", "🙂", "\\", "\\ud83d", "u", '"', "é"])).map("".join))
def test_only_halves_of_characters_change(text):
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_body(json.dumps({"prompt": text}).encode(), TokenizeFields, Caller()).prompt == whole


def test_a_chain_of_responses_is_the_history_sent_whole(api):
    function = {"type": "function"} | TOOLS[0]["function"]
    settings = {"model": "m", "tools": [function], "extra_body": {"cache_salt": "chain"}}
    first = api.sdk.responses.create(input=[ASK], **settings)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": RESULT["content"]}
    whole = api.sdk.responses.create(input=[ASK, *first.output, result], store=False, **settings)
    with api.sdk.responses.stream(input=[result], previous_response_id=first.id, **settings) as stream:
        second = stream.get_final_response()
    assert (second.output_text, second.previous_response_id) == (ANSWER, first.id)
    assert second.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens - 1
    third = api.sdk.responses.create(input="Hello!", previous_response_id=second.id, **settings)
    assert (third.output_text, third.usage.input_tokens > second.usage.input_tokens) == (GREETING, True)
    for id, salt in ((first.id, "another"), (whole.id, "chain")):
        refused = api.http.post(RESPONSES, json={"input": "a", "previous_response_id": id, "cache_salt": salt})
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "previous_response_not_found")


def test_a_response_that_was_cut_goes_on_where_it_stopped(api):
    body, said = {"input": [RIDDLE]}, []
    while not said or said[-1]["status"] == "incomplete":
        said.append(api.http.post(RESPONSES, json=body | {"max_output_tokens": 60}).json())
        body = {"previous_response_id": said[-1]["id"]}
    whole = api.http.post(RESPONSES, json={"input": [RIDDLE]}).json()["output"]
    pieces = [item["content"][0]["text"] for response in said for item in response["output"]]
    assert (len(said) > 2, "".join(pieces)) == (True, whole[0]["content"][0]["text"] + SOLUTION)


def test_thinking_comes_back_through_encrypted_content(shown):
    shown.engine.reply = f"{THOUGHT}</think>Yes."
    body = {"input": [HELLO], "include": ["reasoning.encrypted_content"], "store": False}
    thought, said = shown.http.post(RESPONSES, json=body).json()["output"]
    shown.http.post(RESPONSES, json={"input": [HELLO, thought | {"content": None}, said]}).raise_for_status()
    assert f"<think>\n{THOUGHT}</think>Yes." in shown.engine.prompt


def test_the_store_is_bounded_and_the_key_that_holds_most_gives_way():
    store = Store(100_000)
    store.put("ana", "", "small", b"a" * 1000)
    for number in range(100):
        store.put("bo", "", str(number), b"b" * 10_000)
        assert store.get("bo", "", "0")  # using it keeps it
    kept = [number for number in range(100) if store.get("bo", "", str(number))]
    assert (kept, store.get("ana", "", "small"), store.get("bo", "", "small")) == (
        [0, *range(92, 100)],
        b"a" * 1000,
        None,
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_on_the_chat_route(api, stream):
    tool = {"type": "custom", "custom": {"name": "get_weather"}}
    response = api.http.post(CHAT, json={"messages": [ASK], "tools": [tool], "stream": stream})
    if stream:
        pieces = [
            call
            for event in events(response.iter_lines())
            for call in event["choices"][0]["delta"].get("tool_calls", ())
        ]
        call = pieces[0] | {
            "custom": pieces[0]["custom"] | {"input": "".join(one["custom"]["input"] for one in pieces)}
        }
    else:
        (call,) = response.json()["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "get_weather", "input": "Porto"})
    messages = [ASK, {"role": "assistant", "tool_calls": [call]}, RESULT]
    assert ask(api, CHAT, {"messages": messages, "tools": [tool]}).text == ANSWER
    counted = api.http.post("/tokenize", json={"messages": messages, "return_token_strs": True}).json()
    assert "<function=get_weather>\n<parameter=input>\nPorto\n" in "".join(counted["token_strs"])
    named = api.sdk.chat.completions.create(model="m", messages=[ASK], tools=[tool], tool_choice=tool, max_tokens=60)
    assert named.choices[0].finish_reason in ("tool_calls", "length")


@each_route
@pytest.mark.parametrize(
    "setting",
    [
        {"enable_thinking": False}, {"think": False}, {"thinking": {"type": "disabled"}}, {"reasoning": "off"},
        {"reasoning": {"enabled": False}}, {"reasoning_effort": "none"},
    ],
    ids=str,
)  # fmt: skip
def test_every_spelling_turns_thinking_off(shown, route, setting):
    answer = ask(shown, route, translated({"messages": [HELLO]}, CHAT, route) | setting)
    assert (answer.warnings, shown.engine.prompt.endswith("<think></think>")) == ("", True)


@each_route
def test_every_spelling_of_a_limit_and_of_a_schema(api, route):
    def send(cue, **fields):
        return ask(api, route, translated({"messages": [cue]}, CHAT, route) | fields)

    for name in ("n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"):
        assert send(RIDDLE, **{name: 5}).reasoning == "Let me take this slowly"
        assert send(HELLO, **{name: -1}).text == GREETING
    schema = {"const": {"paws": 8}}
    any_object = {"response_format": {"type": "json_object"}}
    for fields in (
        {"response_format": {"type": "json_object", "schema": schema}},
        any_object | {"json_schema": schema},
    ):
        assert send(LEGS, **fields).text == '{"paws":8}'


@each_route
def test_a_setting_without_effect_is_named_unless_it_asks_for_nothing(shown, route):
    body = translated({"messages": [HELLO]}, CHAT, route)
    assert ask(shown, route, body | {"typical_p": 1.0, "mirostat": 0, "user": "u", "cache_prompt": True}).warnings == ""
    asked = {
        "mirostat": 2,
        "novel": 1,
        "reasoning": {"effort": "ultra", "pace": 1},
        "repeat_penalty": 2,
        "repetition_penalty": 1,
    }
    warnings = ask(shown, route, body | asked).warnings
    assert all(f"'{name}'" in warnings for name in ("mirostat", "novel", "ultra", "reasoning.pace", "repeat_penalty"))


@each_route
def test_a_prefill_that_cannot_become_the_answer_is_refused_and_an_introduction_is_not(api, route):
    def continued(start):
        format = {"type": "json_schema", "json_schema": {"schema": TOTAL, "strict": True}}
        said = {"role": "assistant", "content": start}
        return chat(api, route, LEGS, said, continue_final_message=True, response_format=format, max_tokens=200)

    for start in ('{"total": ', '{\n  "to', '{"total":8}'):
        assert list(json.loads(start + continued(start).text)) == ["total"]
    assert "does not fit" in continued('{"sum":').error
    introduced = continued("Here it is: ")
    assert (list(json.loads(introduced.text)), "no start" in introduced.warnings) == (["total"], True)


@each_route
@pytest.mark.parametrize("stream", [False, True])
def test_a_strict_call_that_slips_past_its_grammar_is_an_error(shown, route, stream):
    """In XML the string 1 cannot be told from the number."""
    parameters = {"properties": {"a": {"enum": ["1", 2]}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}]
    shown.engine.reply = "</think><tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    assert "the property 'a' breaks enum" in chat(shown, route, HELLO, tools=tools, stream=stream).error


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/v1/embeddings", "no embeddings"),
        ("/v1/audio/speech", "only text"),
        ("/api/chat", "Ollama"),
        ("/responses", "/v1"),
    ],
)
def test_a_route_that_others_have_says_that_it_is_missing(shown, path, words):
    response = shown.http.post(path, json={})
    assert (response.status_code, words in response.json()["error"]["message"]) == (404, True)
