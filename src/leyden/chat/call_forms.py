"""The forms in which models write a call: how each is read, and how it is enforced."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from leyden.chat.grammars import json_calls as json_grammar
from leyden.chat.grammars import xml_calls as xml_grammar
from leyden.chat.parsing.bare_json_calls import BareJsonReader
from leyden.chat.parsing.calls import CALL, CALL_END, CallReader
from leyden.chat.parsing.json_calls import JsonReader
from leyden.chat.parsing.xml_calls import XmlReader

# A reply that may be text or calls. The text is not blank, and ends wherever the reader would see a call begin.
_TEXT_THEN_CALLS = r"""
text_and_opening[lazy]: TEXT OPENING
ONLY_TEXT: /\s{0,8}\S/ TEXT
start: ONLY_TEXT | text_and_opening calls
"""
_TEXT_OR_ONE_CALL = r"""
ONLY_TEXT: (/\s{0,8}\S/ TEXT) & ~(/[\s;]*\{\s*"(name|type)"/ TEXT)
start: ONLY_TEXT | CALL calls
"""


@dataclass(frozen=True)
class CallForm:
    """A call is the `opening`, the `head`, the `parameters` and the `tail`."""

    reader: type[CallReader]
    opening: str
    head: Callable[[str], str]  # given the tool's name
    parameters: Callable[[dict[str, Any]], str]  # given the arguments
    tail: str
    several: bool  # a reply may have more than one call
    # Lark rules. They may use TEXT, which is any text.
    shared_rules: str  # with `any_parameters` among them
    optional_call_rules: str  # `start`, from CALL, which is the opening, and `calls`, which is all that follows it
    tool_rules: Callable[[str, Any], list[str]]  # given the rule's name and the parameters' schema

    def written(self, name: str, arguments: dict[str, Any]) -> str:
        return self.opening + self.head(name) + self.parameters(arguments) + self.tail


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _xml_head(name: str) -> str:
    return f"{name}>\n"


def _xml_parameters(arguments: dict[str, Any]) -> str:
    texts = {key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()}
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())


def _json_head(name: str) -> str:
    return f'"name": {_json(name)}, "arguments": '


def _bare_json_head(name: str) -> str:
    return f'{_json(name)}, "parameters": '


XML = CallForm(
    reader=XmlReader,
    opening=f"{CALL}\n<function=",
    head=_xml_head,
    parameters=_xml_parameters,
    tail=f"</function>\n{CALL_END}",
    several=True,
    shared_rules=xml_grammar.SHARED_RULES,
    optional_call_rules='OPENING: "<function="' + _TEXT_THEN_CALLS,
    tool_rules=xml_grammar.tool_rules,
)
JSON = CallForm(
    reader=JsonReader,
    opening=f"{CALL}\n{{",
    head=_json_head,
    parameters=_json,
    tail=f"}}\n{CALL_END}",
    several=True,
    shared_rules=json_grammar.SHARED_RULES,
    optional_call_rules=r'OPENING: "<tool_call>" /\s*/ "{"' + _TEXT_THEN_CALLS,
    tool_rules=json_grammar.tool_rules,
)
BARE_JSON = CallForm(  # Llama 3's
    reader=BareJsonReader,
    opening='{"name": ',
    head=_bare_json_head,
    parameters=_json,
    tail="}",
    several=False,
    shared_rules=json_grammar.SHARED_RULES,
    optional_call_rules=_TEXT_OR_ONE_CALL,
    tool_rules=json_grammar.tool_rules,
)
