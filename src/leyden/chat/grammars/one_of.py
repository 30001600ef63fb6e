"""Whether no value fits two branches of a `oneOf`. Only then is it the `anyOf` that a grammar can enforce."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, TypeAlias

from leyden.chat.schemas import listed_values, possible_types, resolve

_MOST_DEPTH = 4
_Nodes: TypeAlias = list[dict[str, Any]]  # schemas that must all hold


def branches_are_disjoint(node: dict[str, Any], root: Any) -> bool:
    """False where that cannot be shown."""
    beside = {keyword: value for keyword, value in node.items() if keyword != "oneOf"}
    branches = [{"allOf": [beside, branch]} for branch in node["oneOf"]]
    if _have_own_tags(branches, root):
        return True
    return all(_disjoint(first, second, root, 0) for first, second in combinations(branches, 2))


def _have_own_tags(branches: list[Any], root: Any) -> bool:
    """The usual case, which needs no look at every pair: each lists its own values, for itself or for one property."""
    if _list_own_values(branches, root):
        return True
    objects = [_conjuncts(branch, root) or [] for branch in branches]
    if any(possible_types(nodes) != {"object"} for nodes in objects):
        return False
    always_there = set.intersection(*map(_required, objects))
    return any(_list_own_values([_property(nodes, key) for nodes in objects], root) for key in always_there)


def _list_own_values(schemas: list[Any], root: Any) -> bool:
    seen: set[Any] = set()
    for schema in schemas:
        lists = (listed_values(node) for node in _conjuncts(schema, root) or ())
        values = next((values for values in lists if values is not None), None)
        if values is None or any(isinstance(value, list | dict) or value in seen for value in values):
            return False
        seen.update(values)
    return True


def _required(nodes: _Nodes) -> set[str]:
    return {str(key) for node in nodes if isinstance(node.get("required"), list) for key in node["required"]}


def _disjoint(first: Any, second: Any, root: Any, depth: int) -> bool:
    ones, others = _conjuncts(first, root), _conjuncts(second, root)
    if ones is None or others is None:
        return True
    both = ones + others
    common_types = possible_types(both)
    if not common_types or _no_listed_value_is_common(both):
        return True
    if common_types <= {"integer", "number"} and _ranges_part(both, "minimum", "maximum"):
        return True
    if common_types == {"string"} and _ranges_part(both, "minLength", "maxLength"):
        return True
    if depth == _MOST_DEPTH:
        return False
    for key in _required(both) if common_types == {"object"} else ():
        if _disjoint(_property(ones, key), _property(others, key), root, depth + 1):
            return True
    # A union is apart from whatever each of its members is apart from.
    for nodes, other in ((ones, second), (others, first)):
        for members in _unions(nodes):
            if all(_disjoint(member, other, root, depth + 1) for member in members):
                return True
    return False


def _conjuncts(schema: Any, root: Any) -> _Nodes | None:
    """The schema with all that its `$ref` and `allOf` demand too. None if that includes `false`."""
    nodes: dict[int, dict[str, Any]] = {}
    pending = [schema]
    while pending:
        node = pending.pop()
        if node is False:
            return None
        if isinstance(node, dict) and id(node) not in nodes:
            nodes[id(node)] = node
            pending.append(resolve(node.get("$ref"), root))
            pending += node["allOf"] if isinstance(node.get("allOf"), list) else []
    return list(nodes.values())


def _no_listed_value_is_common(nodes: _Nodes) -> bool:
    lists = [values for node in nodes if (values := listed_values(node)) is not None]
    return bool(lists) and not any(all(value in values for values in lists) for value in lists[0])


def _ranges_part(nodes: _Nodes, least: str, most: str) -> bool:
    def numbers(keyword: str) -> list[float]:
        return [node[keyword] for node in nodes if type(node.get(keyword)) in (int, float)]

    lows = [(value, False) for value in numbers(least)]
    highs = [(value, False) for value in numbers(most)]
    if least == "minimum":
        lows += [(value, True) for value in numbers("exclusiveMinimum")]
        highs += [(value, True) for value in numbers("exclusiveMaximum")]
    return any(low > high or (low == high and (above or below)) for low, above in lows for high, below in highs)


def _property(nodes: _Nodes, key: str) -> dict[str, Any]:
    """What they ask of one property's value."""
    schemas = []
    for node in nodes:
        properties = node.get("properties")
        if isinstance(properties, dict) and key in properties:
            schemas.append(properties[key])
        elif "patternProperties" not in node:
            schemas.append(node.get("additionalProperties", True))
    return {"allOf": schemas}


def _unions(nodes: _Nodes) -> Iterator[list[Any]]:
    return (node[keyword] for node in nodes for keyword in ("anyOf", "oneOf") if isinstance(node.get(keyword), list))
