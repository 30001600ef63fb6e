import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leyden.chat.call_forms import JSON
from leyden.chat.parsing.events import Arguments, CallEnd, CallStart, Reasoning, Text
from tests.chat.parsing.test_parser import called, events_of, parse, splits, texts, values


def call(value, **options):
    return f"<tool_call>\n{json.dumps(called(value), **options)}\n</tool_call>"


def streamed(pieces, **options):
    """All that a client sees, with neighbouring pieces of one kind joined."""
    seen = []
    for event in events_of(pieces, form=JSON, **options):
        field = {Reasoning: "text", Text: "text", Arguments: "json", CallStart: "name", CallEnd: "arguments"}
        if not seen or seen[-1][0] is not type(event):
            seen.append([type(event), ""])
        seen[-1][1] += getattr(event, field[type(event)])
    return seen


@settings(max_examples=40)
@given(st.lists(st.dictionaries(texts, values, max_size=3), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_what_the_json_module_writes_is_read_back(calls, ascii, indented):
    expected = [{"name": "f", "arguments": arguments} for arguments in calls]
    written = (json.dumps(one, ensure_ascii=ascii, indent=2 if indented else None) for one in expected)
    text = "Now.\n" + "".join(f"<tool_call>\n{one}\n</tool_call>\n" for one in written)
    for pieces in splits(text):
        assert json.dumps(parse(pieces, form=JSON)) == json.dumps(("", "Now.", expected))


def test_any_split_of_damaged_calls_gives_the_same_stream():
    rng, kinds = random.Random(0), set()
    parts = [call("v"), call('é🙂"\n'), call([1, {"b": "}"}]), "<tool_call>", "</think>", "\n", "x", "STOP"]
    for _ in range(400):
        text = "".join(rng.choices(parts, k=rng.randint(1, 5)))
        for _ in range(rng.randint(0, 2)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *'"\\{},<']) + text[at + rng.choice([0, 1, 12, 999]) :]
        options = {"thinking": rng.random() < 0.3, "ended": rng.choice(["stop", "length"]), "stops": ["STOP"]}
        whole, *others = (streamed(pieces, **options) for pieces in splits(text))
        assert all(other == whole for other in others), (text, options)
        kinds.update(kind for kind, _ in whole)
    assert len(kinds) == 5


@pytest.mark.parametrize(
    "inside",
    [
        '{"name": "f", "arguments": {"a": "v",}}',
        '{"name": "f", "arguments": {"a": "v"}',
        '{"name": "f", "arguments": {"a": "v"}}}',
        '{"name": "f", "arguments": {"a": 1 2}}',
        '{"name": "f", "arguments": {"a": [1, 2}}',
        '{"name": "f", "arguments": {"a": NaN}}',
        r'{"name": "f", "arguments": {"a": "\d"}}',
        r'{"name": "f", "arguments": {"a": "\ud83d"}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "parameters": {"a": "v"}}',
        '{"name": "f", "name": "g"}',
        '{"name": ""}',
        '{"arguments": {}}',
        "{'name': 'f'}",
        pytest.param('{"name": "f", "arguments": {"a": ' + "[" * 300 + "]" * 300 + "}}", id="deep"),
    ],
)
def test_a_malformed_call_is_text_to_the_byte_and_the_next_one_counts(inside):
    text = f"Now \n<tool_call>\n{inside}\n</tool_call>"
    for pieces in splits(f"{text}\n{call('w')}"):
        assert parse(pieces, form=JSON) == ("", text, [called("w")])
    with pytest.raises(json.JSONDecodeError):  # so that no client runs what was streamed of it
        json.loads("".join(piece for kind, piece in streamed([text]) if kind is Arguments))


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('<tool_call>{"name":"f","arguments":{"a":"v"}}</tool_call>', {"a": "v"}),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "v"}}\n', {"a": "v"}),
        ('<tool_call>\n{"arguments": {"a": "v", "b": 1}, "name": "f"}\n</tool_call>', {"a": "v", "b": 1}),
        ('<tool_call>\n{"name": "f", "arguments": "{\\"a\\": 1}"}\n</tool_call>', {"a": 1}),
        (
            '<tool_call>\n{"name": "f", "arguments": {"a": "1\n2", "b": ["\t"]}}\n</tool_call>',
            {"a": "1\n2", "b": ["\t"]},
        ),
        ('<tool_call>\n{"name": "f"}\n</tool_call>', {}),
    ],
)
def test_a_call_with_a_slip_in_its_form_still_counts(text, arguments):
    assert all(parse(pieces, form=JSON) == ("", "", [{"name": "f", "arguments": arguments}]) for pieces in splits(text))


def test_a_string_streams_as_it_is_written_and_a_cut_call_is_text_only_if_the_model_ended_it():
    text = "Now " + call('say "é"\nthree').partition("ree")[0]
    expected = [[Text, "Now"], [CallStart, "f"], [Arguments, r'{"a": "say \"é\"\nth']]
    assert streamed([*text, ""], ended="length") == expected
    assert parse([*text, ""], form=JSON) == ("", text, [])


def test_thinking_and_the_options_work_as_in_the_other_form():
    assert parse([*f"Do it.\n{call('v')}", ""], True, form=JSON) == ("Do it.\n", "", [called("v")])
    assert parse([*f"{call('v')}</think>No.", ""], True, form=JSON) == (call("v"), "No.", [])
    assert parse([call("v") + call("w")], form=JSON, one_call=True) == ("", "", [called("v")])
    text = "<tool_call>{]" + call("v")
    assert parse([text], form=JSON, structured=True) == ("", text, [])
