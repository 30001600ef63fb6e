"""A call's values are untyped text. Their types come back from the tool's schema."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # the templates print past scalars so
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def _alternatives(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """A schema and all that it refers to or combines, each once."""
    pending, seen = [schema], set()
    while pending:
        if not isinstance(node := pending.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        for key in ("anyOf", "oneOf", "allOf"):
            pending += node[key] if isinstance(node.get(key), list) else []
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            target = root
            for step in reference.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            pending.append(target)


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _allowed_types(parameters: Any, name: str) -> set[str]:
    types: set[str] = set()
    for owner in _alternatives(parameters, parameters):
        properties = owner.get("properties")
        schema = properties.get(name) if isinstance(properties, dict) else None
        for node in _alternatives(schema or owner.get("additionalProperties"), parameters):
            declared = node.get("type", [])
            types.update(map(str, declared if isinstance(declared, list) else [declared]))
            types.update(map(_type_of, node["enum"] if isinstance(node.get("enum"), list) else []))
            types.update([_type_of(node["const"])] if "const" in node else [])
    return types | {"integer"} if "number" in types else types


def typed(text: str, parameters: Any, name: str) -> Any:
    """Text that fits none of the allowed types is passed on as it is, for the client to reject."""
    try:
        value = from_json(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    types = _allowed_types(parameters, name)
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    return value if not isinstance(value, str) and (not types or _type_of(value) in types) else text
