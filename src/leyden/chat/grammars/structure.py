"""The form that a request demands of its answer, in llguidance's terms."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from leyden.chat.grammars.formats import FORMATS
from leyden.chat.schemas import rewritten
from leyden.errors import RequestError

MAX_SOURCE_CHARACTERS = 512 << 10
FREE_WHITESPACE = r"[ \t\n\r]{1,64}"  # bounded, so that a model cannot write it for ever
CALL_SPACING = {"item_separator": ", ?", "key_separator": ": ?"}  # the templates write the spaces


class UnenforceableError(Exception):
    pass


@dataclass(frozen=True)
class Structure:
    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any
    param: str  # the field that asked for it
    whitespace: str | None = None  # a pattern for the gaps in JSON, which is otherwise compact
    strict: bool = False  # a keyword of a schema that cannot be enforced is an error, and not a warning

    def lark(self) -> str:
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
    """For a schema that `keywords.enforceable` has rewritten. `oneOf` is read as `anyOf`."""

    def without_notes(node: dict[str, Any]) -> dict[str, Any]:
        dropped = {"x-guidance"}  # llguidance's settings are not the client's to choose
        if str(node.get("format")) not in FORMATS:
            dropped.add("format")
        return {key: value for key, value in node.items() if key not in dropped}

    settings = {"whitespace_flexible": False, "coerce_one_of": True} | options
    return "%json " + json.dumps(rewritten(schema, without_notes) | {"x-guidance": settings})


def check_size(source: Any, param: str) -> None:
    if (size := len(json.dumps(source, ensure_ascii=False))) > MAX_SOURCE_CHARACTERS:
        raise refusal(param, f"it has {size:,} characters, and the limit is {MAX_SOURCE_CHARACTERS:,}")


def first_line(reason: str) -> str:
    return reason.strip().splitlines()[0][:300].rstrip(".")


def refusal(param: str, reason: str) -> RequestError:
    return RequestError(f"{param} cannot be enforced: {first_line(reason)}.", param)
