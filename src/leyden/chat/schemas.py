"""Finding one's way in a JSON schema, which may be malformed or refer to itself."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def listed_values(node: dict[str, Any]) -> list[Any] | None:
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) else None


def possible_types(nodes: Iterable[dict[str, Any]]) -> set[str]:
    """Those that a value can have if it fits all of these schemas, going by their own `type`, `const` and `enum`."""
    types = set(TYPES)
    for node in nodes:
        if "type" in node:
            declared = set(map(str, node["type"] if isinstance(node["type"], list) else [node["type"]]))
            types &= (declared | {"integer"}) if "number" in declared else declared
        if (values := listed_values(node)) is not None:
            whole = (int(value) if isinstance(value, float) and value.is_integer() else value for value in values)
            types &= set(map(type_of, whole))
    return types


def resolve(reference: Any, root: Any) -> Any:
    """What a `$ref` within the schema points to, or None."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))  # a JSON pointer's escapes
    return target


def alternatives(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """A schema and all that it refers to or combines, each once."""
    pending = [schema]
    seen = set()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(node.get(key), list):
                pending += node[key]
        pending.append(resolve(node.get("$ref"), root))


def rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy in which `change` has been applied to the schema and each one within it."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: rewritten(item, change) for name, item in value.items()}
        else:
            copy[key] = value if key in _DATA else rewritten(value, change)
    return change(copy)
