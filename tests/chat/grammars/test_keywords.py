"""What is left of a schema admits the very values that the schema accepts. jsonschema is the judge."""

import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leyden.chat.grammars.limited import run_limited
from leyden.chat.grammars.one_of import branches_are_disjoint
from leyden.chat.grammars.patterns import without_lookaround
from leyden.chat.grammars.reply import answer_grammar
from leyden.chat.grammars.structure import Structure
from leyden.errors import RequestError
from tests.chat.grammars.test_grammar import admits

VALUES = [
    None, True, 0, 3, 2.5, "", "a", "ab", "a..b", [], ["a"], ["a", "b"], ["b", "a"], ["a", "a"],
    {}, {"a": 1}, {"ab": 1}, {"a": "a"}, {"k1": 1, "k2": 2}, {"a": None},
]  # fmt: skip
INTEGERS = {"type": "object", "additionalProperties": {"type": "integer"}}


def grammar_for(schema, strict=False):
    whole = {"type": "object", "properties": {"outer": {"properties": {"inner": {"$ref": "#/$defs/it"}}}}}
    return answer_grammar(
        Structure("json", whole | {"$defs": {"it": schema, "unused": {"not": {"const": 1}}}}, "format", strict=strict)
    )


def admitted(grammar, value):
    return admits(grammar.source, json.dumps({"outer": {"inner": value}}, separators=(",", ":")))


@pytest.mark.parametrize(
    "schema",
    [
        {"not": {}},
        {"anyOf": [{"not": {}}, {"type": "string"}]},
        {"not": {"type": ["null", "number"]}},
        {"type": "object", "properties": {"a": {"not": {}}}},
        INTEGERS | {"propertyNames": {"type": "string"}},
        INTEGERS | {"propertyNames": {"enum": ["a", "k1"]}},
        INTEGERS | {"propertyNames": {"pattern": "^k[0-9]$"}},
        INTEGERS | {"propertyNames": {"minLength": 2}},
        {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        {"type": "array", "uniqueItems": False},
        {"type": "object", "properties": {"a": {}}, "unevaluatedProperties": False},
        {"type": "string", "pattern": r"^(?!.*\.\.)(?=.*b)", "maxLength": 2**53},
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 2**63 - 1},
        {"oneOf": [{"type": "string"}, {"type": "integer", "maximum": 2}, {"type": "integer", "minimum": 3}]},
        {"$schema": "http://json-schema.org/schema#", "type": "null"},
    ],
    ids=lambda schema: json.dumps(schema)[-60:],
)
def test_these_are_enforced_exactly(schema):
    grammar, judge = (
        grammar_for(schema, strict=True),
        jsonschema.Draft202012Validator({k: v for k, v in schema.items() if k != "$schema"}),
    )
    assert [admitted(grammar, value) for value in VALUES] == [judge.is_valid(value) for value in VALUES]


@pytest.mark.parametrize(
    ("kept", "keyword", "value"),
    [
        ({"type": "array", "items": {"type": "string"}}, "uniqueItems", True),
        ({"type": "array"}, "contains", {"const": "a"}),
        ({"type": "string"}, "not", {"const": "a"}),
        ({"type": "string", "minLength": 1}, "pattern", r"(a)\1"),
        ({"type": "string", "minLength": 1}, "pattern", "(?<!b)"),
        ({"type": "object", "properties": {"a": {"type": "integer"}, "b": {}}}, "minProperties", 1),
        (INTEGERS, "dependentRequired", {"a": ["b"]}),
        (INTEGERS, "propertyNames", {"not": {"const": "a"}}),
        ({"type": "integer"}, "oneOf", [{}, {"minimum": 1}]),
    ],
)
def test_any_other_keyword_is_dropped_alone_or_with_strict_is_named(kept, keyword, value):
    grammar, judge = grammar_for(kept | {keyword: value}), jsonschema.Draft202012Validator(kept)
    assert [admitted(grammar, one) for one in VALUES] == [judge.is_valid(one) for one in VALUES]
    (warning,) = grammar.warnings
    assert re.search(f"{keyword}.* in the property 'outer.inner'", warning)
    with pytest.raises(RequestError, match=f"{keyword}.* in the property 'outer.inner'"):
        grammar_for(kept | {keyword: value}, strict=True)


def test_a_one_of_with_thousands_of_tags_is_quick_enough():
    tagged = [{"type": "object", "properties": {"tag": {"const": n}}, "required": ["tag"]} for n in range(3000)]
    for branches in (tagged, [{"const": n, "title": "a"} for n in range(3000)]):
        assert run_limited(branches_are_disjoint, {"oneOf": branches}, None)


LOOKAHEADS = [
    r"(?!\.)", r"(?!.*\.\.)", r"(?!.*a{2})", r"(?!^[-+.]*$)", r"(?!\s+$)", r"(?!ab|-)", r"(?!a[^b]$)", r"(?!.*\s)",
    r"(?!.*-$)", r"(?!$)", r"(?=.*b)", r"(?=.{2,3}$|-)",
]  # fmt: skip


@given(st.lists(st.sampled_from(LOOKAHEADS), max_size=3), st.lists(st.text("ab.- ", max_size=5), min_size=20))
def test_leading_lookaheads_become_patterns_that_match_the_same(lookaheads, texts):
    pattern = "^" + "".join(lookaheads) + "[^+]*$"
    plain = without_lookaround(pattern)
    assert plain.exact
    for text in texts:
        assert all(re.search(one, text) for one in plain.patterns) == bool(re.search(pattern, text)), text


simple = st.sampled_from(
    [
        {}, {"type": "string"}, {"type": "integer"}, {"type": "number"}, {"type": ["null", "string"]}, {"const": "a"},
        {"enum": [3, "ab"]}, {"const": 3.0}, {"minimum": 3}, {"exclusiveMaximum": 3}, {"maxLength": 1},
        {"minLength": 2}, {"type": "object"}, {"required": ["a"]}, {"additionalProperties": False},
        {"$ref": "#/$defs/a"}, False,
    ]
)  # fmt: skip
schemas = st.recursive(
    simple,
    lambda inner: (
        st.builds(
            lambda keyword, parts: {keyword: parts},
            st.sampled_from(["allOf", "anyOf"]),
            st.lists(inner, min_size=1, max_size=3),
        )
        | st.builds(lambda part: {"type": "object", "properties": {"a": part}, "required": ["a"]}, inner)
    ),
    max_leaves=5,
)


@given(st.lists(schemas, min_size=8, max_size=8))
def test_branches_that_are_called_disjoint_share_no_value(branches):
    definitions = {"$defs": {"a": {"const": 1}}}
    fitting = [
        {
            index
            for index, value in enumerate(VALUES)
            if jsonschema.Draft202012Validator({"allOf": [branch]} | definitions).is_valid(value)
        }
        for branch in branches
    ]
    for first in range(8):
        for second in range(first):
            if branches_are_disjoint({"oneOf": [branches[first], branches[second]]}, definitions):
                assert not fitting[first] & fitting[second]
