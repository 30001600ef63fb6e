import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leyden.chat.arguments import typed
from leyden.chat.parser import Parser
from leyden.chat.stops import StopStrings

TOOLS = {"f": {"properties": {"a": {"type": "string"}}}}


def call(value):
    return f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


def parse(pieces, thinking=False, tools=TOOLS, ended="stop", stops=()):
    finder = StopStrings(stops)
    parser, parts = Parser(thinking, tools, finder), []
    for n, piece in enumerate(pieces, 1):
        if not finder.stopped:
            parts.append(parser.feed(piece, ended if n == len(pieces) else None))
    calls = [dict(call.function) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def splits(text):
    rng = random.Random(0)
    yield from ([text], [*text, ""])
    for _ in range(5):
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        yield [text[begin:end] for begin, end in zip([0, *cuts], [*cuts, None], strict=True)]


def test_the_shared_cases(shared):
    cases = [json.loads(line) for line in (shared / "cases/model-output.jsonl").read_text().splitlines()]
    assert len(cases) >= 25
    for case in cases:
        tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case["tools"] or []}
        for pieces in splits(case["text"]):
            reasoning, content, calls = parse(pieces, case["thinking"], tools, case["ended"].replace("eos", "stop"))
            expected = [case["expect"][key] for key in ("reasoning", "content", "tool_calls")]
            assert json.dumps([reasoning.strip(), content.strip(), calls]) == json.dumps(expected), case["name"]


fragments = ["<tool_call>", "<function=f>", "<parameter=a>", "</parameter>", "</function>", "</tool_call>", "</think>"]
soup = st.lists(st.sampled_from([*fragments, call("v"), "\n", " ", "x", "<", "</t", "STOP"]), max_size=14).map("".join)


@given(soup, st.booleans(), st.sampled_from(["stop", "length"]), st.sampled_from([(), ("STOP",)]))
def test_the_result_does_not_depend_on_how_the_text_is_split(text, thinking, ended, stops):
    whole, *others = (parse(pieces, thinking, TOOLS, ended, stops) for pieces in splits(text))
    assert all(other == whole for other in others)


@given(soup.filter(lambda value: "</parameter>" not in value))
def test_a_value_arrives_unchanged(value):
    assert parse([*call(value)]) == ("", "", [{"name": "f", "arguments": {"a": value}}])


@given(soup)
def test_without_tools_or_thinking_all_is_content(text):
    assert parse([*text, ""], tools={}) == ("", text, [])


def test_stop_strings_apply_to_the_answer_only():
    assert parse(["Total: 3\n</think>\n\n  Sum. Total: 3"], True, stops=["Total:"]) == ("Total: 3\n", "  Sum. ", [])


def test_a_malformed_call_is_content_and_a_cut_one_is_nothing():
    text = "Now <tool_call>\n<function=f>\n<parameter=a>\nv"
    assert (parse([text]), parse([text], ended="length")) == (("", text, []), ("", "Now", []))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "a dozen", "a dozen"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": "array"}, "[" * 5000 + "]" * 5000, "[" * 5000 + "]" * 5000),
        ({"enum": [1, 2]}, "2", 2),
        ({"const": "2"}, "2", "2"),
        ({"$ref": "#/properties/a"}, "True", True),
        ({"type": {"not": "a type"}, "anyOf": 3}, "1", "1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_odd_values_and_schemas(schema, text, value):
    assert json.dumps(typed(text, {"properties": {"a": schema}}, "a")) == json.dumps(value)
