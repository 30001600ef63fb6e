"""Grammars for a list of facts, whose evidence can be held to a span of a text. Whitespace in it becomes one space."""

import json
import re
from collections.abc import Sequence
from typing import Any

LEAST_EVIDENCE = 12  # characters, or a weak model settles for one letter
# Words and whole numbers, but single characters in scripts without spaces.
_UNITS = re.compile(
    r"(?:(?<![^\s(])[-\u2212](?=\d))?[^\W\u2e80-\ud7a3]+(?:(?<=\d)(?:[.,:/]\d[^\W\u2e80-\ud7a3]*|%))*|\S| "
)


def _units(text: str) -> list[str]:
    """As they are spelled inside a JSON string."""
    return [json.dumps(unit, ensure_ascii=False)[1:-1] for unit in _UNITS.findall(" ".join(text.split()))]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _kind(kinds: Sequence[str]) -> str:
    return "(" + " | ".join(_literal(_literal(name)) for name in kinds) + ")"  # quoted for JSON, then for the grammar


def _outline(gap: str, **values: str) -> tuple[str, str]:
    """The right sides of the rules for the whole and for a fact with these fields. Lark and GBNF spell these alike."""

    def spaced(*parts: str) -> str:
        return f" {gap} ".join(parts) if gap else " ".join(parts)

    def field(name: str, value: str) -> str:
        return spaced(_literal(f'"{name}"'), '":"', value)

    fields = [part for name, value in values.items() for part in ('","', field(name, value))][1:]
    fact = spaced('"{"', *fields, '"}"')
    further_fact = spaced('","', "fact")
    reply = spaced('"{"', field("facts", f'"[" ({gap} fact ({further_fact})*)?'), '"]"', '"}"')
    return reply, fact


def lark(kinds: Sequence[str], quotable: str | None, compact: bool) -> str:
    """For Leyden, whose llguidance has a rule for the spans of a text."""
    return _lark(quotable, compact, statement="STRING", kind=_kind(kinds))


def lark_for_records(record: dict[str, Any], quotable: str, compact: bool) -> str:
    """What llguidance cannot enforce of a record's schema is checked afterwards."""
    options = {"x-guidance": {"lenient": True, "coerce_one_of": True, "whitespace_flexible": False}}
    return f"{_lark(quotable, compact, record='record')}\nrecord: %json {json.dumps(record | options)}"


def _lark(quotable: str | None, compact: bool, **fields: str) -> str:
    start, fact = _outline("" if compact else "GAP?", evidence="EVIDENCE" if quotable else "STRING", **fields)
    rules = [f"start: {start}", f"fact: {fact}", r"GAP: /[ \n]{1,16}/"]
    rules.append(r'STRING: /"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})+"/')
    if quotable:
        least = min(LEAST_EVIDENCE, len("".join(_units(quotable))))
        # One pattern for both its length and its ends, since each one that is intersected multiplies the lexer's work.
        shape = f"[^ ].{{{least - 2},}}[^ ]" if least > 1 else "[^ ]"
        rules.append(rf'EVIDENCE: "\"" (SPAN & /{shape}/) "\""')
        rules.append("SPAN: %regex " + json.dumps({"substring_chunks": _units(quotable)}))
    return "\n".join(rules)


def _gbnf_evidence(quotable: str) -> list[str]:
    """GBNF has no rule for spans. So each unit gets one, `fromN`, which gives that unit and may go on to the next."""
    units = _units(quotable)
    least = min(LEAST_EVIDENCE, len("".join(units)))

    def span(start: int, length: int) -> str | None:
        """The shortest from here that is so long, and then as many more units as the model likes."""
        text = ""
        for last in range(start, len(units)):
            text += units[last]
            if len(text) >= length and units[last] != " ":
                rest = f" from{last + 1}?" if last + 1 < len(units) else ""
                return _literal(text) + rest
        return None

    openings = [span(n, least) for n, unit in enumerate(units) if unit != " "]
    evidence = r'evidence ::= "\"" (' + " | ".join(filter(None, openings)) + r') "\""'
    continuations = [f"from{n} ::= {span(n, 1)}" for n in range(1, len(units)) if units[n - 1] != " "]
    return [evidence, *continuations]


def gbnf(kinds: Sequence[str], quotable: str | None, compact: bool) -> str:
    """For the other runtimes."""
    evidence = "evidence" if quotable else "string"
    start, fact = _outline("" if compact else "gap", evidence=evidence, statement="string", kind=_kind(kinds))
    rules = [f"root ::= {start}", f"fact ::= {fact}", r"gap ::= [ \n]{0,16}"]
    rules.append(r'string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))+ "\""')
    if quotable:
        rules += _gbnf_evidence(quotable)
    return "\n".join(rules)
