"""Lark rules for the calls of one tool, in the form that `json_calls` reads."""

from typing import Any

from leyden.chat.grammars.structure import CALL_SPACING, UnenforceableError, json_rule

SHARED_RULES = f"any_parameters: {json_rule({'type': 'object'}, **CALL_SPACING)}"
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")


def tool_rules(name: str, parameters: Any) -> list[str]:
    """The rule `name` matches arguments that fit the schema. Where it lists the parameters, no others are written."""
    types = parameters.get("type", "object") if isinstance(parameters, dict) else None
    if "object" not in (types if isinstance(types, list) else [types]):
        raise UnenforceableError("its parameters are not an object")
    schema = parameters | {"type": "object"}
    if _lists_every_parameter(parameters):
        schema = {"additionalProperties": False} | schema
    return [f"{name}: {json_rule(schema, **CALL_SPACING)}"]


def _lists_every_parameter(schema: dict[str, Any]) -> bool:
    if any(keyword in schema for keyword in _COMBINING):
        return False
    listed = schema.get("properties")
    required = schema.get("required", [])
    return isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
