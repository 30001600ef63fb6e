import json

from leyden.extract.facts import KINDS, validate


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
    found = [f.rejected or (f.evidence, f.start) for f in validate(reply, text, KINDS)]
    assert found == [("cat\n  sat.", 4), "duplicate", ("(x+y)", 25), "not found", "empty", "bad kind", "empty"]
