import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leyden.chat.call_forms import BARE_JSON, XML
from leyden.chat.conversation import Conversation
from leyden.chat.parsing.arguments import allowed_types, typed
from leyden.chat.parsing.events import Arguments, CallEnd, Reasoning, Text
from leyden.chat.parsing.parser import Parser
from leyden.chat.parsing.stops import StopStrings
from leyden.chat.prompting.prompts import Prompter

TOOLS = {"f": {"properties": {"a": {"type": "string"}}}}


def call(value, name="f"):
    return f"<tool_call>\n<function={name}>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


def called(value):
    return {"name": "f", "arguments": {"a": value}}


def events_of(pieces, thinking=False, tools=TOOLS, ended="stop", stops=(), form=XML, **options):
    parser, events = Parser("</think>" if thinking else None, tools, StopStrings(stops), form.reader, **options), []
    for n, piece in enumerate(pieces, 1):
        if not parser.stopped:
            events += parser.feed(piece, ended if n == len(pieces) else None)
    return events


def parse(*arguments, **options):
    events = events_of(*arguments, **options)
    calls = [{"name": e.name, "arguments": json.loads(e.arguments)} for e in events if isinstance(e, CallEnd)]
    return *("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Text)), calls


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
soup = st.lists(
    st.sampled_from([*fragments, call("v"), call("v")[:40], call("v")[40:], "\n", " ", "x", "<", "</t", "STOP"]),
    max_size=14,
).map("".join)


@settings(max_examples=1000)
@given(soup, st.booleans(), st.sampled_from(["stop", "length"]), st.sampled_from([(), ("STOP",)]))
def test_the_result_does_not_depend_on_how_the_text_is_split(text, thinking, ended, stops):
    whole, *others = (parse(pieces, thinking, TOOLS, ended, stops) for pieces in splits(text))
    assert all(other == whole for other in others)


# What the form cannot tell from the end of a value.
AMBIGUOUS = re.compile(r"(\n</parameter>|</parameter>\n)\s*(<parameter=[^>\n]+>|</function>\s*</tool_call>)")
texts = (soup | st.text()).filter(lambda value: not AMBIGUOUS.search(f"\n{value}\n</parameter>"))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3))
KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


@pytest.fixture(scope="module")
def lightning(parrot):
    return Prompter(parrot)


@settings(max_examples=300)
@given(calls=st.lists(st.dictionaries(st.sampled_from(["a", "b c", "é", "items"]), values), min_size=1, max_size=3))
def test_calls_that_the_real_template_renders_are_parsed_back_unchanged(lightning, calls):
    tools = {
        f"f{n}": {"properties": {key: {"type": KINDS.get(type(value), "null")} for key, value in arguments.items()}}
        for n, arguments in enumerate(calls)
    }
    expected = [{"name": name, "arguments": arguments} for name, arguments in zip(tools, calls, strict=True)]
    said = {"role": "assistant", "tool_calls": [{"function": function} for function in expected]}
    rendered = lightning.tokenizer.decode(lightning.chat(Conversation.parse(messages=[said], ending="closed")).ids)
    text = rendered.partition("<think></think>")[2].removesuffix("<|im_end|>\n")
    for pieces in splits(text):
        assert json.dumps(parse(pieces, tools=tools)) == json.dumps(("", "", expected))


@given(texts)
def test_a_value_arrives_unchanged(value):
    assert parse([*call(value)]) == ("", "", [called(value)])


@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": ["string", "null"]}, {}])
def test_a_string_streams_as_it_is_written_and_a_cut_one_is_never_closed(schema):
    text = call('say "one"\ntwo\nthree')
    events = events_of([*text[: text.index("ree")], ""], tools={"f": {"properties": {"a": schema}}}, ended="length")
    assert "".join(e.json for e in events if isinstance(e, Arguments)) == r'{"a": "say \"one\"\ntwo\nth'
    assert not any(isinstance(event, CallEnd | Text) for event in events)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Do it.\n{call('v')}\n", ("Do it.\n", "", [called("v")])),
        (f"Do it.\n{call('v')}\n{call('w')}\n</think>\n ", ("Do it.\n", "", [called("v"), called("w")])),
        (f"{call('v')}</think>{call('w')}", (call("v"), "", [called("w")])),
        (f"{call('v')}</think>No.", (call("v"), "No.", [])),
        (f"{call('v')} or not</think>", (f"{call('v')} or not", "", [])),
        (call("v", "undeclared"), (call("v", "undeclared"), "", [])),
        (call("v")[:45], (call("v")[:45], "", [])),
    ],
)
def test_calls_inside_thinking_count_only_as_the_last_thing_written(text, expected):
    assert all(parse(pieces, thinking=True) == expected for pieces in splits(text))


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call><function=f><parameter=a>v</parameter></function></tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nv</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nv\n</parameter>\n</function>\n",
        "<tool_call>\n<function=f>\n<parameter=a>\nv\n</function>\n</tool_call>\n",
    ],
)
def test_a_call_with_a_slip_in_its_form_still_counts_when_the_model_ends_its_turn(text):
    assert all(parse(pieces) == ("", "", [called("v")]) for pieces in splits(text))


BLOCK = "<function=f>\n<parameter=a>\nv\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Let me look.\n{BLOCK}", ("Let me look.", 1)),
        (f"Let me look.\n{BLOCK}\n</tool_call>", ("Let me look.", 1)),
        (f"{BLOCK}\n{BLOCK}\n{call('v')}\nDone.", ("Done.", 3)),
        (BLOCK.replace("=f", "=g"), (BLOCK.replace("=f", "=g"), 0)),
        ("Write <function=f> first.", ("Write <function=f> first.", 0)),
        (BLOCK[:-25], (BLOCK[:-25], 0)),
    ],
)
def test_a_whole_block_that_names_a_declared_tool_needs_no_opener(text, expected):
    assert all(parse(pieces) == ("", expected[0], [called("v")] * expected[1]) for pieces in splits(text))


BARE = '{"name": "f", "parameters": {"a": "v"}}'


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (BARE, 1),
        ("\n" + BARE.replace(" ", "").replace("parameters", "arguments"), 1),
        (BARE.replace("{", '{"type": "function", ', 1), 1),
        (f"{BARE}; {BARE}\n{BARE}", 3),
        (BARE.replace('"f"', '"Ada"'), 0),
        ('{"name": "f", "age": 3}', 0),
        (f"Like this: {BARE}", 0),
        (BARE[:-3], 0),
    ],
)
def test_llama_3s_calls_are_told_from_other_json(text, calls):
    for pieces in splits(text):
        assert parse(pieces, form=BARE_JSON) == ("", "" if calls else text, [called("v")] * calls)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([BARE, BARE[:9], BARE[9:], BARE[:30], ";", " ", "x", "{", '"', "\\"])).map("".join))
def test_nor_does_reading_llama_3s_calls_depend_on_the_split(text):
    whole, *others = (parse(pieces, form=BARE_JSON) for pieces in splits(text))
    assert all(other == whole for other in others)


def test_options_for_one_call_and_for_a_structured_answer():
    assert parse([call("v") + call("w")], one_call=True) == ("", "", [called("v")])
    assert parse([*f"[{call('v')}", ""], structured=True) == ("", f"[{call('v')}", [])


@given(soup)
def test_without_tools_or_thinking_all_is_content(text):
    assert parse([*text, ""], tools={}) == ("", text, [])


def test_stop_strings_apply_to_the_answer_only():
    assert parse(["Total: 3\n</think>\n\n  Sum. Total: 3"], True, stops=["Total:"]) == ("Total: 3\n", "  Sum. ", [])
    assert parse([call("Total: 3")], stops=["Total:"]) == ("", "", [called("Total: 3")])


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
    assert json.dumps(typed(text, allowed_types({"properties": {"a": schema}}, "a"))) == json.dumps(value)
