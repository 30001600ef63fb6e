"""A call's values are untyped text. Their types come back from the tool's schema."""

import json
import re
from typing import Any

from pydantic_core import from_json

from leyden.chat.schemas import alternatives, type_of

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # the templates print past scalars so
_WORDS = (*PYTHON_WORDS, *PYTHON_WORDS.values())
_NUMBER_SO_FAR = re.compile(r"[-+.0-9eE]*")


def allowed_types(parameters: Any, name: str) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    for owner in alternatives(parameters, parameters):
        properties = owner.get("properties")
        schema = properties.get(name) if isinstance(properties, dict) else None
        if schema is None:
            schema = owner.get("additionalProperties")
        for node in alternatives(schema, parameters):
            types |= _own_types(node)
    if "number" in types:
        types.add("integer")
    return types


def _own_types(node: dict[str, Any]) -> set[str]:
    """Those that one schema names or lists values of, without the schemas that it refers to."""
    declared = node.get("type", [])
    types = set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    if isinstance(node.get("enum"), list):
        types.update(map(type_of, node["enum"]))
    if "const" in node:
        types.add(type_of(node["const"]))
    if declared and node.get("nullable") is True:
        types.add("null")
    return types


def typed(text: str, types: set[str]) -> Any:
    """Text that fits none of the allowed types is passed on as it is, for the client to reject."""
    try:
        value = from_json(PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    if isinstance(value, str):  # strings stand bare in a call, so its quotes are a part of it
        return text
    return value if not types or type_of(value) in types else text


def is_string(start: str, types: set[str]) -> bool:
    """Whether a value that starts so will be a string, however it goes on."""
    if types == {"string"}:
        return True
    start = start.strip()
    if container := {"{": "object", "[": "array"}.get(start[:1]):
        return bool(types) and container not in types
    return not (_NUMBER_SO_FAR.fullmatch(start) or any(word.startswith(start) for word in _WORDS))
