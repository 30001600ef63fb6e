"""Whatever text a grammar admits, the parser reads as calls that jsonschema accepts."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from leyden.chat.call_forms import BARE_JSON, JSON, XML
from leyden.chat.conversation import Conversation
from leyden.chat.grammars.formats import FORMATS
from leyden.chat.grammars.reply import reply_grammar
from leyden.errors import RequestError
from tests.chat.parsing.test_parser import parse

BYTES = LLTokenizer("byte")
LURES = ["\n</parameter>\n", "</parameter>", "<parameter=a>", "</function>\n</tool_call>", '"', "}", "]", "\n", "None"]
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}}}
SCHEMAS = [
    {"type": "string"},
    {"type": ["string", "null"]},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": r"^\d{2}/x$|^b|c$"},
    {"enum": ["red", "two\nlines", 3, None, True]},
    {"type": "integer", "minimum": 5, "maximum": 50},
    {"anyOf": [{"type": "boolean"}, {"type": "null"}, {"const": "auto"}]},
    {"type": "array", "items": {"enum": ["</parameter>", 1]}, "maxItems": 3},
    {"$ref": "#/$defs/Node"},
    {"allOf": [{"type": "string"}, {"enum": ["a", "bb", 1]}], "minLength": 2},
    {"type": "string", "minLength": 1, "maxLength": 200},
    {"type": "string", "maxLength": 100_000, "pattern": "a"},
    {"type": "string", "format": "email", "maxLength": 254, "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]\.[a-z]$"},
    *({"type": "string", "format": name} for name in FORMATS),
]


def grammar_of(parameters, form=XML, **fields):
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": fields.pop("strict", True)}}
    ]
    return reply_grammar(Conversation.parse(messages=[{"role": "user"}], tools=tools, **fields), False, form).source


def admits(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def wander(grammar, rng):
    matcher, text = LLMatcher(BYTES, grammar), b""
    while not matcher.is_accepting():
        piece = list(rng.choice(LURES).encode())
        if rng.random() < 0.5 or matcher.validate_tokens(piece) < len(piece):
            bias = matcher.compute_logit_bias()
            piece = [rng.choice([byte for byte in range(128) if bias[byte]])]
        assert matcher.consume_tokens(piece), matcher.get_error()
        text += bytes(piece)
    return text.decode()


@pytest.mark.parametrize(
    ("form", "schema"),
    [
        *((XML, schema) for schema in SCHEMAS),
        *((form, schema) for form in (JSON, BARE_JSON) for schema in SCHEMAS[:10]),
    ],
    ids=lambda value: json.dumps(value)[:50] if isinstance(value, dict) else value.reader.__name__,
)
def test_every_admitted_call_fits_its_schema(form, schema):
    parameters = {
        "type": "object",
        "properties": {"b": {"type": "boolean"}, "a": schema},
        "required": ["a"],
        "additionalProperties": False,
        "$defs": {"Node": NODE | {"additionalProperties": False}},
    }
    grammar, rng = grammar_of(parameters, form, tool_choice="required"), random.Random(0)
    checker = jsonschema.Draft202012Validator(parameters, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    for _ in range(25):
        _, content, (call,) = parse([wander(grammar, rng)], tools={"f": parameters}, form=form)
        assert content == ""
        checker.validate(call["arguments"])


def test_the_calls_of_the_shared_cases_are_admitted_as_the_model_wrote_them(shared):
    cases = [json.loads(line) for line in (shared / "cases/model-output.jsonl").read_text().splitlines()]
    cases = [case for case in cases if case["expect"]["finish_reason"] == "tool_calls"]
    assert len(cases) >= 17
    for case in cases:
        tools = [{"function": tool["function"] | {"strict": True}} for tool in case["tools"]]
        grammar = reply_grammar(Conversation.parse(messages=[{"role": "user"}], tools=tools), False, XML).source
        compact = case["name"] != "nested_array_over_several_lines"
        assert admits(grammar, case["text"].rpartition("</think>")[2]) == compact, case["name"]


def test_a_strict_tool_leaves_text_free_but_no_call_unchecked():
    grammar = grammar_of({"properties": {"a": {"type": "integer"}}, "required": ["a"]})
    call = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    assert all(admits(grammar, text) for text in ("No <tool_call> here.", call, f"Now:\n{call}\n{call}\n"))
    twice = call.replace("</function>", "<parameter=a>\n1\n</parameter>\n</function>")
    wrong = ("", " ", twice, call.replace("1", "x"), call.replace("=f", "=g"), "Now " + call.replace("\n", ""))
    unwrapped = call.replace("<tool_call>\n", "").replace("1", "x")
    assert not any(admits(grammar, text) for text in (*wrong, unwrapped))


@pytest.mark.parametrize(
    "schema", [{"not": {"const": 1}}, {"$ref": "#/properties/a"}, {"type": "array", "uniqueItems": True}, 3]
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(schema):
    parameters = {"properties": {"a": schema}}
    with pytest.raises(RequestError, match="tools cannot be enforced: in f, "):
        grammar_of(parameters)
    loose = grammar_of(parameters, strict=False, tool_choice="required")
    assert admits(loose, "<tool_call>\n<function=f>\n<parameter=a>\n[1, 1]\n</parameter>\n</function>\n</tool_call>")


def test_json_calls_are_checked_as_far_as_the_request_asks():
    parameters = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    misfits = (call.replace("1", '"x"'), call.replace('"a": 1', ""), call.replace("1", '1, "b": 2'))
    strict = grammar_of(parameters, JSON)
    assert all(admits(strict, text) for text in ("No <tool_call> here.", call, f"Now:\n{call}\n{call}\n"))
    wrong = ("", *misfits, call.replace('"f"', '"g"'), "Now " + call.replace("\n", ""))
    assert not any(admits(strict, text) for text in wrong)

    with pytest.raises(RequestError, match="tools cannot be enforced: in f, "):
        grammar_of(parameters | {"not": {"required": ["b"]}}, JSON)
    loose = grammar_of(parameters | {"not": {"required": ["b"]}}, JSON, strict=False, tool_choice="required")
    assert admits(loose, call)
    assert not any(admits(loose, text) for text in ("No.", *misfits))  # only the one keyword is dropped


def test_a_strict_tool_in_llama_3s_form_leaves_other_json_free():
    grammar = grammar_of({"properties": {"a": {"type": "integer"}}, "required": ["a"]}, BARE_JSON)
    call = '{"name": "f", "parameters": {"a": 1}}'
    assert all(admits(grammar, text) for text in ("No.", '{"nation": 1}', call))
    assert not any(admits(grammar, text) for text in (call.replace("1", '"x"'), " " + call.replace("1", "[]")))
