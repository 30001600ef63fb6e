"""A real server, through the openai SDK and plain HTTP."""

import json

import openai
import pytest

from leyden import LLM, Sampling
from tests.running import server

HELLO = [{"role": "user", "content": "Hello!"}]
IDS = {"return_token_ids": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def api(hybrid, tmp_path_factory):
    with server(hybrid, tmp_path_factory.mktemp("log") / "log", "--max-model-len", 512, "--threads", 1) as running:
        yield running


def test_health_and_models(api):
    assert api.http.get("/health").status_code == 200
    assert [(model.id, model.max_model_len) for model in api.sdk.models.list()] == [("m", 512)]


def test_completions_have_the_bits_of_the_library(api, hybrid):
    expected = list(LLM(hybrid).complete([7, 8, 9], Sampling(seed=4, max_tokens=16, ignore_eos=True, logprobs=2)))
    request = {"model": "m", "prompt": [7, 8, 9], "seed": 4, "logprobs": 2, "extra_body": IDS}
    whole = api.sdk.completions.create(**request)
    *chunks, last = api.sdk.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for choices in (whole.choices, [chunk.choices[0] for chunk in chunks]):
        assert choices[0].prompt_token_ids == [7, 8, 9]
        assert [id for choice in choices for id in choice.token_ids] == [delta.token_id for delta in expected]
        assert [p for c in choices for p in c.logprobs.token_logprobs] == [delta.logprob for delta in expected]
        assert [max(top.values()) for c in choices for top in c.logprobs.top_logprobs] == [
            delta.top_logprobs[0][1] for delta in expected
        ]
        assert "".join(choice.text for choice in choices) == "".join(delta.text for delta in expected)
        assert choices[-1].finish_reason == "length"
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 16, 19)


def test_chat_has_the_bits_of_the_library(api, hybrid):
    expected = list(LLM(hybrid).chat(HELLO, Sampling(seed=2, top_p=0.8, max_tokens=9, ignore_eos=True, logprobs=3)))
    request = {"model": "m", "messages": HELLO, "seed": 2, "top_p": 0.8, "max_completion_tokens": 9}
    request |= {"logprobs": True, "top_logprobs": 3, "extra_body": IDS}
    whole = api.sdk.chat.completions.create(**request)
    opening, *chunks = api.sdk.chat.completions.create(**request, stream=True)
    assert opening.choices[0].delta.role == whole.choices[0].message.role == "assistant"
    assert opening.prompt_token_ids == whole.prompt_token_ids
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    for choices in (whole.choices, [chunk.choices[0] for chunk in chunks]):
        entries = [entry for choice in choices for entry in choice.logprobs.content]
        assert [id for choice in choices for id in choice.token_ids] == [delta.token_id for delta in expected]
        assert [[entry.logprob, *(top.logprob for top in entry.top_logprobs)] for entry in entries] == [
            [delta.logprob, *(logprob for _, logprob in delta.top_logprobs)] for delta in expected
        ]


def test_a_list_of_prompts_gives_a_choice_for_each(api):
    def texts(prompt):
        answer = api.sdk.completions.create(model="m", prompt=prompt, seed=1)
        return [choice.text for choice in answer.choices]

    assert texts(["one", "two"]) == texts("one") + texts("two")


def test_the_end_token_stops_a_reply_unless_ignored(api):
    request = {"model": "m", "prompt": "x", "seed": 1, "max_tokens": 500, "temperature": 50}
    endless = api.sdk.completions.create(**request, extra_body=IDS).choices[0]
    ended = api.sdk.completions.create(**request, extra_body={"return_token_ids": True}).choices[0]
    assert ended.token_ids == endless.token_ids[: endless.token_ids.index(1) + 1]
    assert (ended.finish_reason, endless.finish_reason) == ("stop", "length")


def test_a_stop_string_ends_the_text_and_the_count(api):
    request = {"model": "m", "prompt": "x", "seed": 1, "max_tokens": 100, "extra_body": IDS}
    text = api.sdk.completions.create(**request).choices[0].text
    stop = next(character for character in text[10:] if character.isalpha())
    answer = api.sdk.completions.create(**request, stop=stop)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (text.partition(stop)[0], "stop")
    assert answer.usage.completion_tokens == len(answer.choices[0].token_ids) < 100


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_a_400_with_both_numbers(api, stream):
    with pytest.raises(openai.BadRequestError, match=r"prompt is too long: 700 tokens.*512") as caught:
        api.sdk.completions.create(model="m", prompt=[2] * 700, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("completions", {"prompt": "a", "model": "other"}, 404, "'other' is not served"),
        ("completions", {}, 400, "prompt: Field required"),
        ("completions", {"prompt": ""}, 400, "empty"),
        ("completions", {"prompt": []}, 400, "empty"),
        ("completions", {"prompt": [263]}, 400, "263 is outside"),
        ("completions", {"prompt": [-1]}, 400, "-1 is outside"),
        ("completions", {"prompt": [10**30]}, 400, "is outside"),
        ("completions", {"prompt": [1, "a"]}, 400, "list of token ids"),
        ("completions", {"prompt": "a", "max_tokens": "9"}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        ("completions", {"prompt": "a", "logprobs": 21}, 400, "logprobs"),
        ("completions", {"prompt": "a", "best_of": 2}, 400, "best_of is not supported"),
        ("completions", {"prompt": "a", "n": 129}, 400, "128"),
        ("completions", {"prompt": ["a", "b"], "n": 65}, 400, "128"),
        ("completions", {"prompt": "a", "stop": ["a"] * 65}, 400, "64"),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "min_tokens": 17}, 400, "min_tokens"),
        ("completions", {"prompt": "a", "logit_bias": {"263": 1}}, 400, "logit_bias: token id 263"),
        ("completions", {"prompt": "a", "logit_bias": {"a": 1}}, 400, "logit_bias"),
        ("completions", {"prompt": "a", "stop_token_ids": [-1]}, 400, "stop_token_ids: token id -1"),
        pytest.param("completions", {"prompt": "a" * 200_000}, 400, "200000 tokens > 511", id="word"),
        pytest.param("completions", {"prompt": "a " * (15 << 20)}, 400, "the rest was not counted", id="endless"),
        ("completions", b'{"prompt": "\\ud83"}', 400, "Invalid JSON"),
        ("completions", b'{"prompt": "\xff"}', 400, "not text"),
        ("completions", b"[1]", 400, "JSON object"),
        ("completions", b"", 400, "Invalid JSON"),
        pytest.param("completions", b"[" * 100_000, 400, "recursion limit", id="deep"),
        pytest.param("completions", b" " * 100_000_000, 413, "32 MiB", id="large"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "king"}]}, 400, "messages.0.role"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "smell"}]}]}, 400, "only parts"),
        ("chat/completions", {"messages": HELLO, "response_format": {"type": "yaml"}}, 400, "response_format"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "no tool to call"),
        ("chat/completions", {"messages": HELLO, "tool_choice": {"function": {"name": "f"}}}, 400, "'f', which is not"),
        ("responses", {"input": "a", "previous_response_id": "r"}, 400, "id 'r' not found"),
        ("responses", {"input": [{"type": "item_reference"}]}, 400, "item_reference"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "smell"}]}]}, 400, "'smell'"),
        ("embeddings", {}, 404, "Not Found"),
    ],
)
def test_a_bad_request_names_its_fault(api, route, body, status, words):
    response = api.http.post(f"/v1/{route}", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nulls_neutral_values_and_unknown_fields_pass(api, encoding):
    body = {"prompt": "é", "max_tokens": 1, "n": 1, "stop": None, "presence_penalty": 0.0, "user": "u", "novel": 1}
    response = api.http.post("/v1/completions", content=json.dumps(body, ensure_ascii=False).encode(encoding))
    assert response.json()["usage"]["prompt_tokens"] == 2


def test_n_gives_different_choices_of_which_the_first_is_the_single_one(api):
    request = {"model": "m", "messages": HELLO, "seed": 3, "max_tokens": 8, "extra_body": IDS}
    one, three = (api.sdk.chat.completions.create(**request, n=n) for n in (1, 3))
    assert three.choices[0].token_ids == one.choices[0].token_ids
    assert len({tuple(choice.token_ids) for choice in three.choices}) == 3
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (one.usage.prompt_tokens, 24)
    chunks = [chunk.choices[0] for chunk in api.sdk.chat.completions.create(**request, n=3, stream=True)]
    for choice in three.choices:
        assert [id for chunk in chunks if chunk.index == choice.index for id in chunk.token_ids] == choice.token_ids


def test_bias_stop_tokens_and_a_least_length(api):
    def choice(**body):
        body = {"prompt": "x", "seed": 1, "max_tokens": 9, "return_token_ids": True} | body
        return api.http.post("/v1/completions", json=body).json()["choices"][0]

    a = api.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"][0]
    assert choice(logit_bias={a: 100})["text"] == "a" * 9
    ended = choice(logit_bias={1: 100}, min_tokens=4)
    assert (ended["token_ids"][4:], ended["finish_reason"], ended["stop_reason"]) == ([1], "stop", None)
    named = choice(logit_bias={a: 100}, stop_token_ids=[a])
    assert (named["text"], named["token_ids"], named["stop_reason"]) == ("", [a], a)
    late = choice(logit_bias={a: 100}, stop="aa", min_tokens=4, include_stop_str_in_output=True)
    assert (late["text"], late["stop_reason"]) == ("aaaaa", "aa")


def test_echo_scores_a_prompt_with_the_bits_that_wrote_it_even_when_it_is_cached(api):
    written = api.sdk.completions.create(model="m", prompt=[7], seed=2, max_tokens=150, logprobs=1, extra_body=IDS)
    ids, expected = [7, *written.choices[0].token_ids], written.choices[0].logprobs
    for _ in range(2):
        answer = api.sdk.completions.create(model="m", prompt=ids, max_tokens=0, logprobs=1, echo=True)
        assert answer.choices[0].logprobs.token_logprobs == [None, *expected.token_logprobs]
        assert answer.choices[0].logprobs.top_logprobs == [None, *expected.top_logprobs]
        assert answer.choices[0].text == api.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
        assert answer.usage.completion_tokens == 0


def test_a_cap_beyond_the_context_is_clamped(api):
    answer = api.sdk.completions.create(model="m", prompt=[2] * 500, max_tokens=32_000, extra_body=IDS)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (512, "length")
