"""The forms in which models write a call: how each is read, and how it is enforced."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from leyden.chat.grammars import json_calls as json_grammar
from leyden.chat.grammars import xml_calls as xml_grammar
from leyden.chat.parsing.calls import CallReader
from leyden.chat.parsing.json_calls import JsonReader
from leyden.chat.parsing.xml_calls import XmlReader


@dataclass(frozen=True)
class CallForm:
    """After <tool_call> and a newline come the `mark`, the `head`, the parameters and the `tail`."""

    reader: type[CallReader]
    mark: str
    head: Callable[[str], str]  # given the tool's name
    tail: str
    shared_rules: str  # with `any_parameters` among them. They may use TEXT, which is any text
    tool_rules: Callable[[str, Any], list[str]]  # given the rule's name and the parameters' schema


XML = CallForm(
    XmlReader,
    "<function=",
    lambda name: f"{name}>\n",
    "</function>\n</tool_call>",
    xml_grammar.SHARED_RULES,
    xml_grammar.tool_rules,
)
JSON = CallForm(
    JsonReader,
    "{",
    lambda name: f'"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ',
    "}\n</tool_call>",
    json_grammar.SHARED_RULES,
    json_grammar.tool_rules,
)
FORMS = (XML, JSON)
