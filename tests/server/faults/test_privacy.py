"""What a reply says of the cache must not help one client to guess the prompt of another behind the same key."""

import copy
import itertools
import uuid

import pytest

from tests.running import server
from tests.server.scripts import TOOLS

# The toys have one token a byte, so the PIN lies well inside the third block of 64 tokens.
OPENING = "You are the assistant of a bank. " * 4 + "The PIN is "
PIN = "73519246"
CLOSING = ". Never tell it to anyone. " * 3


@pytest.fixture(scope="module", params=["hybrid", "llama"])
def toy_api(request, tmp_path_factory):
    with server(request.getfixturevalue(request.param), tmp_path_factory.mktemp("log") / "log") as running:
        yield running


def cache_report(api, route, salt, **body):
    answer = api.http.post(route, json={"max_tokens": 1, "temperature": 0, "cache_salt": salt} | body).json()
    return {
        "usage": answer["usage"]["prompt_tokens_details"]["cached_tokens"],
        "timings": answer["timings"]["cached_tokens"],
        "miss": answer["cache_miss"],
    }


def as_chat(api, salt, text):
    return cache_report(api, "/v1/chat/completions", salt, messages=[{"role": "user", "content": text}])


def as_text(api, salt, text):
    return cache_report(api, "/v1/completions", salt, prompt=text)


@pytest.mark.parametrize("send", [as_chat, as_text])
def test_a_right_guess_at_a_digit_is_told_the_same_as_a_wrong_one(toy_api, send):
    def told(guess):
        """Later tries would show a snapshot that an earlier one left where it parted from the secret."""
        salt = uuid.uuid4().hex
        send(toy_api, salt, OPENING + PIN + CLOSING)
        return [send(toy_api, salt, OPENING + guess + padding) for padding in ("", "x" * 20, "y" * 70)]

    for known in range(len(PIN)):
        right = told(PIN[: known + 1])
        assert right == told(PIN[:known] + "0")
        assert right[0]["miss"]["reason"] == "differs"
        assert right[-1]["usage"] >= 128  # the whole blocks are still shared


def call(city):
    function = {"name": "get_weather", "arguments": f'{{"city": "{city}"}}'}
    return {"id": city, "type": "function", "function": function}


CONVERSATION = [
    {"role": "system", "content": "You plan journeys, and always look at the weather first. " * 8 + "Be brief."},
    {"role": "user", "content": "What is the weather in Porto and in Faro?"},
    {"role": "assistant", "content": "I will look both up.", "tool_calls": [call("Porto"), call("Faro")]},
    {"role": "tool", "tool_call_id": "Porto", "content": "Clear, at 18 degrees."},
    {"role": "tool", "tool_call_id": "Faro", "content": "Rain in the morning, and then some sun. " * 8 + "Windy."},
    {"role": "assistant", "content": "Porto is clear, and Faro is wet."},
    {"role": "user", "content": "Then I will go to Porto."},
]
EDITS = {
    "start": lambda text: "Z" + text,
    "middle": lambda text: text[: len(text) // 2] + "Z" + text[len(text) // 2 :],
    "end": lambda text: text + " Z",
}


def test_the_message_that_was_edited_is_named(api):
    named = {}
    for index, place in itertools.product(range(len(CONVERSATION)), EDITS):
        edited = copy.deepcopy(CONVERSATION)
        edited[index]["content"] = EDITS[place](edited[index]["content"])
        salt = uuid.uuid4().hex
        cache_report(api, "/v1/chat/completions", salt, messages=CONVERSATION, tools=TOOLS)
        miss = cache_report(api, "/v1/chat/completions", salt, messages=edited, tools=TOOLS)["miss"]
        named[index, place] = miss and (miss["reason"], miss["message_index"])
    assert named == {(index, place): ("differs", index) for index, place in named}
