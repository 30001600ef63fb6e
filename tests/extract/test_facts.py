import json

import pytest

from leyden.extract.facts import validate
from leyden.extract.question import Question
from leyden.extract.quotes import Quotable


def test_the_validator():
    text, fact = "The cat\n  sat. A catalog (x+y) lies.", {"statement": "S", "kind": "Observation"}
    given = [
        fact | {"evidence": "cat sat."},
        fact | {"evidence": " cat  sat. ", "statement": "s"},
        fact | {"evidence": "(x+y)"},
        fact | {"evidence": "the cat"},
        fact | {"evidence": "."},
        fact | {"evidence": "lies", "kind": "Wish"},
        "nonsense",
    ]
    reply = json.dumps({"facts": [*given, fact | {"evidence": "catalog"}]}, indent=1)[:-12]  # cut off in the last
    found = [f.rejected or (f.evidence, f.start) for f in validate(reply, text, Question())]
    assert found == [("cat\n  sat.", 4), "duplicate", ("(x+y)", 25), "not found", "empty", "bad kind", "empty"]


@pytest.mark.parametrize(
    "statement",
    ["the one claim, as a short sentence that can be understood alone", "The one claim.", "what is the case"],
)
def test_an_echo_of_the_prompt_is_rejected(statement):
    reply = json.dumps({"facts": [{"evidence": "Cats sleep.", "statement": statement, "kind": "Observation"}]})
    assert [fact.rejected for fact in validate(reply, "Cats sleep.", Question())] == ["echo"]


@pytest.mark.parametrize(
    ("text", "quote", "found"),
    [
        ("the “tenant\u2019s” ofﬁce", '"tenant\'s" office', "“tenant\u2019s” ofﬁce"),
        ("a ware\u00adhouse.", "warehouse", "ware\u00adhouse"),
        ("may termi-\nnate it", "may terminate", "may termi-\nnate"),
        ("a third-\nparty fee", "third-party fee", "third-\nparty fee"),
        ("cafe\u0301 au lait", "café au", "cafe\u0301 au"),
        ("5\u00a0kg", "5 kg", "5\u00a0kg"),
        ("倉庫は六時に閉まる", "六時に", "六時に"),
        ("1,200 or 200 euros", "200", "200"),
        ("pay 1,200 euros", "200 euros", None),
        ("pay 12.50 now", "pay 12", None),
        ("holds 10³ l", "holds 103 l", None),
        ("holds 10³ l", "holds 10", None),
        ("at -5 degrees", "5 degrees", None),
        ("pages 10-\n20", "pages 1020", None),
        ("is unable to", "able to", None),
        ("they re-sign", "they resign", None),
        ("you can't go", "you can", None),
    ],
)
def test_only_typography_may_differ_in_a_quote(text, quote, found):
    span = Quotable(text).locate(quote)
    assert (span and text[slice(*span)]) == found
