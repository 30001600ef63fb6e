"""An agent's turns through HTTP, with Lightning's template and the parrot's scripted replies."""

import json
import time

import pytest

from benchmarks.agent import session
from tests.running import common_length, metrics, wait_for
from tests.server.scripts import ASK, HELLO, RESULT, TOOLS


@pytest.fixture
def chat(api, request):
    """Each test has a salt, and so a cache, of its own."""

    def post(messages, **body):
        body = {"messages": messages, "cache_salt": request.node.name, "return_token_ids": True} | body
        return api.http.post("/v1/chat/completions", json=body).raise_for_status().json()

    return post


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_sdk_gets_reasoning_and_calls_streamed_or_not(api):
    whole = api.sdk.chat.completions.create(model="m", messages=[ASK], tools=TOOLS).choices[0]
    with api.sdk.chat.completions.stream(model="m", messages=[ASK], tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Porto"})
        assert choice.message.reasoning_content == "The user wants current weather, so I should ask the tool.\n"
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    messages = [ASK, whole.message, RESULT | {"tool_call_id": whole.message.tool_calls[0].id}]
    answer = api.sdk.chat.completions.create(model="m", messages=messages, tools=TOOLS).choices[0]
    assert (answer.message.content, answer.finish_reason) == ("It is clear in Porto, at 18 degrees Celsius.", "stop")


def test_thinking_off_and_tool_choice_none(chat):
    plain = chat([HELLO], chat_template_kwargs={"enable_thinking": False})["choices"][0]["message"]
    assert plain == {"role": "assistant", "content": "Hello! How can I help you today?"}
    unparsed = chat([ASK], tools=TOOLS, tool_choice="none")["choices"][0]
    assert (unparsed["message"]["content"][:11], unparsed["finish_reason"]) == ("<tool_call>", "stop")


def test_tokenize_gives_the_prompt_of_a_chat(api, chat):
    body = {"messages": [ASK], "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    ids, counted = chat(**body, max_tokens=1)["prompt_token_ids"], api.http.post("/tokenize", json=body).json()
    assert (counted["tokens"], counted["count"], counted["max_model_len"]) == (ids, len(ids), 262144)
    assert api.http.post("/tokenize", json={"prompt": "Hello world"}).json()["tokens"] == [22177, 4304]
    assert api.http.post("/tokenize", json={}).status_code == 400


def test_a_replay_reuses_98_percent_of_what_any_earlier_prompt_shares_on_every_turn(chat):
    prompts = [[]]
    for turn in session():
        answer = chat(**turn.body, max_tokens=4)
        shared = max(common_length(answer["prompt_token_ids"], earlier) for earlier in prompts)
        assert cached(answer) >= 0.98 * shared
        prompts.append(answer["prompt_token_ids"])
    assert len(prompts) == 21


@pytest.mark.parametrize("keeps_reasoning", [True, False])
def test_after_a_pause_only_the_new_message_is_computed(api, chat, keeps_reasoning):
    messages = [{"role": "system", "content": "Be brief."}]
    for n, new in enumerate([ASK, RESULT, HELLO, ASK, RESULT, ASK, RESULT, HELLO]):
        answer = chat([*messages, new], tools=TOOLS)
        ids = answer["prompt_token_ids"]
        new_message_at = [at for at, id in enumerate(ids) if id == 10][-2]  # <|im_start|>
        assert n == 0 or (cached(answer) > new_message_at and answer["cache_miss"] is None)
        reply = answer["choices"][0]["message"]
        messages += [new, {key: value for key, value in reply.items() if keeps_reasoning or "reasoning" not in key}]
        time.sleep(0.3)
        wait_for(lambda: metrics(api)["leyden:look_aheads"] == 0)


def test_a_miss_says_why_in_the_response_and_the_log(api, chat):
    body = session()[6].body | {"max_tokens": 1}
    first, again = chat(**body), chat(**body)
    assert (first["cache_miss"]["message"], again["cache_miss"]) == ("first seen", None)
    assert (cached(first), cached(again)) == (0, len(again["prompt_token_ids"]) - 1)
    assert chat(**body, cache_salt="another tenant")["cache_miss"]["message"] == "first seen"

    body["messages"][3]["content"] += " And more."
    edited = chat(**body)
    exact = common_length(first["prompt_token_ids"], edited["prompt_token_ids"])
    token = exact - exact % 64  # the message is longer than that
    message = f"message 3 differs from the cached conversation at token {token:,} or later"
    assert edited["cache_miss"] == {"reason": "differs", "message": message, "token": token, "message_index": 3}
    assert f"{message} (exactly: at token {exact:,})" in api.log.read_text()


def test_a_stream_ends_with_usage_and_timings(api):
    request = {"model": "m", "messages": [HELLO], "stream": True, "stream_options": {"include_usage": True}}
    list(api.sdk.chat.completions.create(**request))
    *_, finish, last = api.sdk.chat.completions.create(**request)
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    assert finish.timings == last.timings
    assert min(last.timings[name] for name in ("queue_ms", "prompt_ms", "decode_ms")) > 0
