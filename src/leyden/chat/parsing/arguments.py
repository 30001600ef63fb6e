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
        for node in alternatives(owner.get("additionalProperties") if schema is None else schema, parameters):
            declared = node.get("type", [])
            types.update(map(str, declared if isinstance(declared, list) else [declared]))
            types.update(map(type_of, node["enum"] if isinstance(node.get("enum"), list) else []))
            types.update([type_of(node["const"])] if "const" in node else [])
            types.update(["null"] if declared and node.get("nullable") is True else [])
    return types | {"integer"} if "number" in types else types


def typed(text: str, types: set[str]) -> Any:
    """Text that fits none of the allowed types is passed on as it is, for the client to reject."""
    try:
        value = from_json(PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    return value if not isinstance(value, str) and (not types or type_of(value) in types) else text


def is_string(start: str, types: set[str]) -> bool:
    """Whether a value that starts so will be a string, however it goes on."""
    if types == {"string"}:
        return True
    start = start.strip()
    if container := {"{": "object", "[": "array"}.get(start[:1]):
        return bool(types) and container not in types
    return not (_NUMBER_SO_FAR.fullmatch(start) or any(word.startswith(start) for word in _WORDS))
