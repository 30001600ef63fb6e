"""Grammars for a list of facts, whose evidence can be held to a span of a text. Whitespace in it becomes one space."""

import json
import re
from collections.abc import Sequence

LEAST_EVIDENCE = 12  # characters, or a weak model settles for one letter
_UNITS = re.compile(r"[^\W\u2e80-\ud7a3]+|\S| ")  # words, but single characters in scripts without spaces


def _units(text: str) -> list[str]:
    """As they are spelled inside a JSON string."""
    return [json.dumps(unit, ensure_ascii=False)[1:-1] for unit in _UNITS.findall(" ".join(text.split()))]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _outline(kinds: Sequence[str], gap: str, evidence: str, string: str) -> tuple[str, str]:
    """The right sides of the rules for the whole and for a fact. Lark and GBNF spell these alike."""

    def spaced(*parts: str) -> str:
        return f" {gap} ".join(parts) if gap else " ".join(parts)

    def field(name: str, value: str) -> str:
        return spaced(_literal(f'"{name}"'), '":"', value)

    kind = "(" + " | ".join(_literal(_literal(name)) for name in kinds) + ")"
    fact = spaced(
        '"{"', field("evidence", evidence), '","', field("statement", string), '","', field("kind", kind), '"}"'
    )
    more = spaced('","', "fact")
    return spaced('"{"', field("facts", f'"[" ({gap} fact ({more})*)?'), '"]"', '"}"'), fact


def lark(kinds: Sequence[str], quotable: str | None, compact: bool) -> str:
    start, fact = _outline(kinds, "" if compact else "GAP?", "EVIDENCE" if quotable else "STRING", "STRING")
    rules = [f"start: {start}", f"fact: {fact}", r"GAP: /[ \n]{1,16}/"]
    rules.append(r'STRING: /"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})+"/')
    if quotable:
        least = min(LEAST_EVIDENCE, len("".join(_units(quotable))))
        rules.append(r'EVIDENCE: "\"" (SPAN & /[^ ](.*[^ ])?/ & /.{%d,}/) "\""' % least)  # noqa: UP031
        rules.append("SPAN: %regex " + json.dumps({"substring_chunks": _units(quotable)}))
    return "\n".join(rules)


def gbnf(kinds: Sequence[str], quotable: str | None, compact: bool) -> str:
    start, fact = _outline(kinds, "" if compact else "gap", "evidence" if quotable else "string", "string")
    rules = [f"root ::= {start}", f"fact ::= {fact}", r"gap ::= [ \n]{0,16}"]
    rules.append(r'string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))+ "\""')
    if quotable:
        units = _units(quotable)
        least = min(LEAST_EVIDENCE, len("".join(units)))

        def span(start: int, length: int) -> str | None:
            """The shortest from here that is so long, and then as many more units as the model likes."""
            text = ""
            for end in range(start, len(units)):
                if len(text := text + units[end]) >= length and units[end] != " ":
                    return _literal(text) + f" from{end + 1}?" * (end + 1 < len(units))
            return None

        openings = filter(None, (span(n, least) for n, unit in enumerate(units) if unit != " "))
        rules.append(r'evidence ::= "\"" (' + " | ".join(openings) + r') "\""')
        rules += [f"from{n} ::= {span(n, 1)}" for n in range(1, len(units)) if units[n - 1] != " "]
    return "\n".join(rules)
