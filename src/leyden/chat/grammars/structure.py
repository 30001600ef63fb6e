"""The form that a request demands of its answer, in llguidance's terms."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from leyden.chat.schemas import rewritten
from leyden.errors import RequestError

MAX_SOURCE_CHARACTERS = 512 << 10
FREE_WHITESPACE = r"[ \t\n\r]{1,64}"  # bounded, so that a model cannot write it for ever
CALL_SPACING = {"item_separator": ", ?", "key_separator": ": ?"}  # the templates write the spaces

_DATE = r"[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_LEAP_DAY = r"(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)-02-29"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_HOURS = r"T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
# At each index, a pattern for that many groups of an IPv6 address.
_GROUPS = [""] + [rf"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{n}}}" for n in range(8)]
# The formats that llguidance enforces within JSON, for strings that stand bare in a call. Others are only notes.
FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"(?:{_DATE}|{_LEAP_DAY})T{_TIME}",
    "duration": rf"P(?:[0-9]+W|{_HOURS}|(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)(?:{_HOURS})?)",
    "email": rf"[a-zA-Z0-9_%+'-]+(?:\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": "|".join([_GROUPS[8], *(f"{_GROUPS[a]}::{_GROUPS[b]}" for a in range(8) for b in range(8 - a))]),
    "uuid": rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:(?:[a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
}


class UnenforceableError(Exception):
    pass


@dataclass(frozen=True)
class Structure:
    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any
    param: str  # the field that asked for it
    whitespace: str | None = None  # a pattern for the gaps in JSON, which is otherwise compact

    def lark(self) -> str:
        check_size(self.source, self.param)
        if self.kind == "json":
            spacing = {"whitespace_pattern": self.whitespace} if self.whitespace else {}
            return f"start: {json_rule(self.source, **spacing)}"
        if self.kind == "regex":
            return f"start: {regex(self.source)}"
        if self.kind == "choice":
            return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, self.source))
        try:
            return any_to_lark(self.source)
        except Exception as error:  # the converter raises many kinds
            raise refusal(self.param, str(error) or type(error).__name__) from None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def json_rule(schema: Any, **options: str) -> str:
    """`oneOf` is read as `anyOf`. Any other keyword that cannot be enforced is an error."""

    def enforceable(node: dict[str, Any]) -> dict[str, Any]:
        dropped = {"x-guidance"}  # llguidance's settings are not the client's to choose
        if str(node.get("format")) not in FORMATS:
            dropped.add("format")
        return {key: value for key, value in node.items() if key not in dropped}

    settings = {"whitespace_flexible": False, "coerce_one_of": True} | options
    return "%json " + json.dumps(rewritten(schema, enforceable) | {"x-guidance": settings})


def check_size(source: Any, param: str) -> None:
    if (size := len(json.dumps(source, ensure_ascii=False))) > MAX_SOURCE_CHARACTERS:
        raise refusal(param, f"it has {size:,} characters, and the limit is {MAX_SOURCE_CHARACTERS:,}")


def refusal(param: str, reason: str) -> RequestError:
    return RequestError(f"{param} cannot be enforced: {reason.strip().splitlines()[0][:300].rstrip('.')}.", param)
