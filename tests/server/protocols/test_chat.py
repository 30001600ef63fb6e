"""Reasoning, tools and structured output on the chat route, alone and together."""

import json
import re

import jsonschema
import pytest

from tests.server.scripts import ASK, GREETING, HELLO, LEGS, RIDDLE, SOLUTION, THOUGHT, TOOLS, TOTAL, WEATHER

SCHEMA = {"type": "json_schema", "json_schema": {"name": "total", "schema": TOTAL}}
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SWITCH = {"type": "function", "function": {"name": "switch", "parameters": FLAG}}


@pytest.fixture
def chat(api):
    def post(*messages, **body):
        body = {"messages": messages, "seed": 0, "max_tokens": 300, "return_token_ids": True} | body
        answer = api.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        (choice,) = answer["choices"]
        assert len(choice["token_ids"]) == answer["usage"]["completion_tokens"]
        return answer | choice | choice["message"] | answer["usage"]["completion_tokens_details"]

    return post


def calls(answer):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in answer.get("tool_calls", ())]


@pytest.mark.parametrize("budget", [0, 32])
def test_thinking_is_closed_at_its_budget_and_an_answer_follows(chat, budget):
    answer = chat(RIDDLE, thinking_token_budget=budget)
    assert answer["token_ids"].index(13) == answer["reasoning_tokens"] == budget
    assert (answer["content"], answer["finish_reason"]) == (SOLUTION, "stop")


def test_reasoning_is_counted_hidden_switched_off_and_cut(chat):
    whole, hidden = chat(RIDDLE, thinking_token_budget=-1), chat(RIDDLE, include_reasoning=False)
    assert whole["reasoning"] == whole["reasoning_content"]
    assert whole["reasoning_tokens"] == hidden["reasoning_tokens"] == whole["token_ids"].index(13) > 170
    assert hidden["message"] == {"role": "assistant", "content": SOLUTION}
    assert chat(HELLO, reasoning_effort="none")["message"] == {"role": "assistant", "content": GREETING}
    endless = chat(RIDDLE, reasoning_effort="minimal", logit_bias={13: -100, 11: -100})
    assert endless["token_ids"].index(13) == 256
    cut = chat(RIDDLE, max_tokens=5)
    assert (cut["reasoning"], cut["content"], cut["finish_reason"]) == ("Let me take this slowly", "", "length")
    forced = chat(RIDDLE, max_tokens=5, chat_template_kwargs={"force_nonempty_content": True})
    assert forced["content"] == cut["reasoning"]


def test_stop_strings_spare_the_thinking(chat):
    answer = chat(RIDDLE, stop=["snail"])
    assert (answer["content"], answer["finish_reason"], answer["stop_reason"]) == ("The ", "stop", "snail")


def test_spellings_of_one_history_give_one_prompt(chat):
    def ids(*messages):
        return chat(*messages, tools=TOOLS, max_tokens=1)["prompt_token_ids"]

    call = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Porto"}'}}
    said, result = {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "18"}
    plain = ids(
        {"role": "system", "content": "A\n\nB"}, ASK, said | {"reasoning_content": "Hm.", "content": ""}, result
    )
    assert plain == ids(
        {"role": "system", "content": "x-anthropic-billing-header: cch=123;\nA"},
        {"role": "developer", "content": "B"},
        ASK,
        said | {"reasoning": "Hm.", "content": None},
        result | {"content": [{"type": "text", "text": "18"}]},
    )


@pytest.mark.parametrize(
    "function", [{}, {"name": None}, {"name": "gone", "arguments": '{"a": "\\ud83d'}, {"arguments": 3}]
)
def test_a_flawed_past_call_does_not_strand_the_conversation(chat, function):
    said = {"role": "assistant", "tool_calls": [{"function": function}]}
    assert chat(ASK, said, HELLO, tools=TOOLS)["content"] == GREETING


def test_a_final_message_is_continued(chat):
    begun = {"role": "assistant", "content": "Hello! How can"}
    assert chat(HELLO, begun, continue_final_message=True)["content"] == " I help you today?"


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "switch"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SWITCH]}},
    ],
)
def test_a_demanded_call_follows_the_thinking_of_a_model_that_would_only_greet(chat, choice):
    answer = chat(HELLO, tools=[SWITCH, *TOOLS * (choice != "required")], tool_choice=choice, logit_bias={11: 20})
    assert (answer["reasoning"], answer["content"]) == ("A greeting, so I greet back.\n", None)
    assert calls(answer)[0] in (("switch", {"on": True}), ("switch", {"on": False}))
    assert answer["finish_reason"] == "tool_calls"


def test_a_strict_tool_is_held_to_its_schema_and_may_be_left_alone(chat):
    def strict(city):
        parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
        return [{"type": "function", "function": WEATHER | {"strict": True, "parameters": parameters}}]

    free = chat(ASK, tools=strict({"type": "string"}))
    assert (calls(free), free["token_ids"]) == (
        [("get_weather", {"city": "Porto"})],
        chat(ASK, tools=TOOLS)["token_ids"],
    )
    assert calls(chat(ASK, tools=strict({"enum": ["Faro"]})))[0] == ("get_weather", {"city": "Faro"})
    assert chat(HELLO, tools=strict({"type": "string"}))["content"] == GREETING


def test_without_parallel_calls_the_reply_ends_after_one(chat):
    tools = [{"type": "function", "function": {"name": "read_file"}}]
    cue = {"role": "user", "content": "Recite case 9."}
    answer = chat(cue, tools=tools, parallel_tool_calls=False, reasoning_effort="none")
    assert (calls(answer), answer["finish_reason"]) == ([("read_file", {"path": "a.txt"})], "tool_calls")


def test_a_schema_binds_after_the_thinking_and_is_compact_unless_asked(chat):
    compact = chat(LEGS, response_format=SCHEMA)
    assert compact["reasoning"] == "Two cats have eight legs.\n"
    assert re.fullmatch(r'\{"total":\d+\}', compact["content"])
    for format in (SCHEMA, {"type": "json_object"}):
        spaced = chat(LEGS, response_format=format, structured_outputs={"disable_any_whitespace": False})
        assert spaced["content"] == '{"total": 8}'


def test_tools_a_schema_and_a_budget_combine(chat):
    calling = chat(ASK, tools=TOOLS, response_format=SCHEMA)
    assert (calling["reasoning"], calls(calling)) == (THOUGHT, [("get_weather", {"city": "Porto"})])
    answering = chat(LEGS, tools=TOOLS, response_format=SCHEMA, thinking_token_budget=3)
    jsonschema.validate(json.loads(answering["content"]), TOTAL)
    assert answering["reasoning_tokens"] == 3


def test_a_model_that_would_end_while_thinking_must_still_answer(chat):
    answer = chat(HELLO, structured_outputs={"choice": ["yes"]}, logit_bias={11: 100})
    assert (answer["content"], answer["finish_reason"]) == ("yes", "stop")


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{3}/é"}, r"[0-9]{3}/é"),
        ({"choice": ["no", 'say "<|im_end|>"']}, r'no|say "<\|im_end\|>"'),
        ({"choice": ["<|im_end|>"]}, r"<\|im_end\|>"),
        ({"json": json.dumps({"enum": [[1, 2]]})}, r"\[1,2\]"),
        ({"grammar": 'root ::= "a" item{2}\nitem ::= [x-z]'}, "a[x-z]{2}"),
        ({"grammar": 'start: "(" WORD ")"\nWORD: /[a-c]{4}/'}, r"\([a-c]{4}\)"),
    ],
)
def test_the_structures_that_vllm_has(api, chat, structure, pattern):
    assert re.fullmatch(pattern, chat(HELLO, structured_outputs=structure)["content"])
    answer = api.http.post("/v1/completions", json={"prompt": "a", "structured_outputs": structure}).json()
    assert re.fullmatch(pattern, answer["choices"][0]["text"])


@pytest.mark.parametrize(
    ("structure", "words"),
    [
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "http://127.0.0.1:9/schema"}}, "127.0.0.1:9"),
        ({"json": {"$ref": "#"}}, "cannot be enforced"),
        ({"json": {"const": "a" * 600_000}}, "limit is 524,288"),
        ({"regex": "("}, "structured_outputs.regex"),
        ({"regex": r"[^\s\S]"}, "structured_outputs.regex"),
        ({"regex": "(" * 50_000 + ")" * 50_000}, "structured_outputs.regex"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "structured_outputs.grammar"),
        ({"grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(30_000))}, "cannot be enforced"),
        ({"grammar": "start: T0\n" + "".join(f"T{n}: T{n + 1}\n" for n in range(30_000))}, "cannot be enforced"),
        (
            {"json": {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(12_000)}}},
            "enforced",
        ),
        ({"regex": "a", "choice": ["a"]}, "cannot both be set"),
        ({"structural_tag": "{}"}, "structural_tag is not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_structure_that_cannot_be_enforced_is_refused_before_the_stream(api, structure, words):
    body = {"messages": [HELLO], "structured_outputs": structure, "stream": True}
    response = api.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
