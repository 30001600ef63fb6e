"""Rewrites a JSON schema into the keywords that llguidance enforces, and tells which had to be dropped."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any, TypeAlias

from leyden.chat.grammars.formats import FORMATS
from leyden.chat.grammars.one_of import branches_are_disjoint
from leyden.chat.grammars.patterns import without_lookaround
from leyden.chat.schemas import TYPES, listed_values, resolve

_Node: TypeAlias = dict[str, Any]
_Path: TypeAlias = tuple[str, ...]  # of properties' names
_Compile: TypeAlias = Callable[[Any], str | None]  # gives the reason if a schema does not compile

_NEVER_ENFORCED = (
    "not", "uniqueItems", "propertyNames", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef",
)  # fmt: skip
# They ask nothing by themselves, but llguidance would refuse them.
_IDLE = ("$schema", "then", "else", "minContains", "maxContains", "$dynamicAnchor", "$recursiveAnchor")
# llguidance enforces these with some values and not with others. Each is given with the type to which it applies.
_SOMETIMES_ENFORCED = {
    **dict.fromkeys(("pattern", "minLength", "maxLength"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
    **dict.fromkeys(("minItems", "maxItems"), "array"),
    **dict.fromkeys(("patternProperties", "minProperties", "maxProperties"), "object"),
}
_NOTES = ("title", "description", "default", "examples", "$comment")
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
# llguidance counts in 64 bits, and lengths in 32. Bounds beyond are narrowed, which keeps every reply valid.
_LARGEST_NUMBER = 9 * 10**18
_LONGEST = 2**31 - 1
_MOST_UNIQUE_VALUES = 5  # they have 326 arrangements
_NAMES_IN_A_PATH = 4


@dataclass(frozen=True)
class Unenforced:
    path: _Path
    keyword: str

    def __str__(self) -> str:
        place = f"the property {'.'.join(self.path)[:120]!r}" if self.path else "the schema"
        return f"{self.keyword} in {place}"


def enforceable(schema: Any, error_of: _Compile, error_of_part: _Compile) -> tuple[Any, list[Unenforced]]:
    """The result may still not compile, if no one keyword is to blame."""
    schema = copy.deepcopy(schema)
    dropped = [Unenforced(path, keyword) for node, path in _walk(schema) for keyword in _rewrite(node, schema)]
    if error_of(schema):
        for node, path in _walk(schema):
            dropped += [Unenforced(path, keyword) for keyword in _prune(node, error_of_part)]
    return schema, dropped


def _walk(root: Any) -> Iterator[tuple[_Node, _Path]]:
    """Each schema that a value can meet, once. One may be changed before those within it are looked for."""
    pending: list[tuple[Any, _Path]] = [(root, ())]
    seen = {}  # holds them too, so that no id is used again
    while pending:
        node, path = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        yield node, path
        inner = [(resolve(node.get("$ref"), root), path)]
        for keyword in ("additionalProperties", "items", "prefixItems", "additionalItems", "allOf", "anyOf", "oneOf"):
            value = node.get(keyword)
            inner += [(schema, path) for schema in (value if isinstance(value, list) else [value])]
        for keyword in ("properties", "patternProperties"):
            if isinstance(named := node.get(keyword), dict):
                inner += [(schema, (*path, name)[-_NAMES_IN_A_PATH:]) for name, schema in named.items()]
        pending += reversed(inner)


def _rewrite(node: _Node, root: Any) -> list[str]:
    """In place, and without moving anything that a `$ref` may point to. Returns what it dropped."""
    dropped = []
    if isinstance(pattern := node.get("pattern"), str):
        plain = without_lookaround(pattern)
        node["pattern"], *others = plain.patterns
        _demand(node, *({"pattern": other} for other in others))
        if not plain.exact:
            dropped.append("the lookaround of pattern")
    if isinstance(node.get("oneOf"), list) and not branches_are_disjoint(node, root):
        dropped.append("oneOf, whose branches may overlap,")  # it is read as anyOf
    if _bare(resolve(node.get("$ref"), root), root) in (False, {"not": {}}, {"allOf": [False]}):
        del node["$ref"]  # llguidance takes a schema that nothing fits only where it stands
        _demand(node, False)
    _narrow_bounds(node)
    for keyword in _NEVER_ENFORCED:
        if keyword not in node:
            continue
        equivalent = _equivalent(keyword, node, root)
        del node[keyword]
        if equivalent is None:
            dropped.append(keyword)
        elif equivalent is not True:
            _demand(node, equivalent)
    for keyword in _IDLE:
        node.pop(keyword, None)
    return dropped


def _demand(node: _Node, *schemas: Any) -> None:
    if schemas and isinstance(others := node.setdefault("allOf", []), list):
        others += schemas


def _narrow_bounds(node: _Node) -> None:
    for keyword, value in node.items():
        if type(value) not in (int, float):
            continue
        if keyword in ("maximum", "exclusiveMaximum"):
            node[keyword] = min(value, _LARGEST_NUMBER)
        elif keyword in ("minimum", "exclusiveMinimum"):
            node[keyword] = max(value, -_LARGEST_NUMBER)
        elif keyword in ("maxLength", "maxItems", "maxProperties"):
            node[keyword] = min(value, _LONGEST)


def _equivalent(keyword: str, node: _Node, root: Any) -> _Node | bool | None:
    """A schema that asks what the keyword does, or None if there is none."""
    value = node[keyword]
    if keyword == "not":
        return _negated(_bare(value, root))
    if keyword == "propertyNames":
        return _with_names(_bare(value, root))
    if keyword == "uniqueItems":
        return _without_repeats(node, root) if value is True else True
    if keyword == "if":
        return None if "then" in node or "else" in node else True
    if keyword.startswith("unevaluated") and value is False and not any(other in node for other in _COMBINING):
        if keyword == "unevaluatedProperties":
            node.setdefault("additionalProperties", False)
        else:
            node.setdefault("items", False)
        return True
    return True if keyword != "contains" and value in (True, {}) else None


def _bare(schema: Any, root: Any) -> Any:
    """Without its notes. One that only refers to another is that other, and `true` is the empty schema."""
    for _ in range(2):
        if not isinstance(schema, dict):
            break
        schema = {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}
        if schema.keys() == {"$ref"}:
            schema = resolve(schema["$ref"], root)
    return {} if schema is True else schema


def _negated(schema: Any) -> _Node | bool | None:
    if schema == {}:
        return False
    if schema is False:
        return True
    if isinstance(schema, dict) and schema.keys() == {"type"}:
        excluded = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        if "integer" not in excluded:  # no type holds just the other numbers
            return {"type": [kind for kind in TYPES if kind not in (*excluded, "integer")]}
    return None


def _with_names(names: Any) -> _Node | bool | None:
    """Objects whose keys all fit a schema."""
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    asked = names.keys() - {"type", "format"}
    if asked in ({"enum"}, {"const"}):
        keys = [key for key in listed_values(names) or () if isinstance(key, str)]
        return {"properties": dict.fromkeys(keys, True), "additionalProperties": False}
    if asked == {"pattern"} and isinstance(names["pattern"], str):
        pattern = names["pattern"]
    elif not asked:
        if str(names.get("format")) not in FORMATS:
            return True
        pattern = f"^(?:{FORMATS[names['format']]})$"
    elif asked <= {"minLength", "maxLength"}:
        pattern = rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    else:
        return None
    if without_lookaround(pattern).patterns != [pattern]:
        return None
    return {"patternProperties": {pattern: True}, "additionalProperties": False}


def _without_repeats(node: _Node, root: Any) -> _Node | bool | None:
    """An array of few possible values has few arrangements, which can be listed."""
    if node.get("maxItems") in (0, 1):
        return True
    items = _bare(node.get("items"), root)
    if not isinstance(items, dict) or "prefixItems" in node:
        return None
    values = [False, True] if items == {"type": "boolean"} else listed_values(items)
    if values is None or len(values) > _MOST_UNIQUE_VALUES:
        return None
    distinct = [value for index, value in enumerate(values) if value not in values[:index]]
    arrangements = [list(chosen) for count in range(len(distinct) + 1) for chosen in permutations(distinct, count)]
    return {"anyOf": [{"enum": arrangements}, {"type": [kind for kind in TYPES if kind != "array"]}]}


def _prune(node: _Node, error_of: _Compile) -> list[str]:
    """Drops each keyword that does not compile by itself."""
    dropped = []
    for keyword, kind in _SOMETIMES_ENFORCED.items():
        if keyword not in node:
            continue
        alone = {"type": kind, keyword: node[keyword]}
        if keyword == "minLength" and "pattern" in node:
            alone["pattern"] = node["pattern"]
        if kind == "object":  # whether these compile depends on the keys beside them
            alone["required"] = node.get("required", [])
            for named in ("properties", "patternProperties"):
                if isinstance(node.get(named), dict):
                    alone[named] = dict.fromkeys(node[named], True)
        if error_of(alone):
            del node[keyword]
            dropped.append(keyword)
            if keyword == "patternProperties":
                node.pop("additionalProperties", None)  # it would now apply to those keys too
    return dropped
