"""Lark rules for the calls of one tool, in the form that `xml_calls` reads: strings bare, and other values as JSON."""

import json
from collections.abc import Iterator
from itertools import count, product
from typing import Any

from leyden.chat.grammars.structure import CALL_SPACING, FORMATS, UnenforceableError, json_rule, literal, regex
from leyden.chat.parsing.arguments import PYTHON_WORDS
from leyden.chat.schemas import resolve, rewritten, type_of

# A bare value ends at the first tag at which the reader could end it.
SHARED_RULES = r"""
NO_TAG: TEXT & ~(TEXT "</parameter>" TEXT)
any_text[lazy]: "\n</parameter>" | "\n" TEXT ("\n</parameter>" | "</parameter>\n")
any_value: any_text "\n"?
any_parameters: ("<parameter=" /[^<>\s]{1,256}/ ">" any_value)*
"""
_CLOSE = r'"\n</parameter>\n"'
_MOST_UNORDERED = 64  # the bits in a rule's parameter
_MOST_BRANCHES, _MOST_CHARACTERS = 512, 4 << 20
_OTHER_TYPES = ["object", "array", "number", "boolean", "null"]
_UNENFORCEABLE = ("not", "if", "dependentRequired", "dependentSchemas", "dependencies", "propertyNames")


def _branches(
    schema: Any, root: Any, depth: int = 0, visits: Iterator[int] | None = None
) -> list[list[dict[str, Any]]]:
    """The schema as alternatives, each a list of plain schemas that must all hold."""
    if next(visits := visits or count()) > _MOST_BRANCHES:
        raise UnenforceableError("a schema has too many alternatives")
    if isinstance(schema, bool):
        return [[]] * schema
    if not isinstance(schema, dict) or depth > 32:
        raise UnenforceableError("a schema is not an object, or a $ref leads nowhere or in a circle")
    if keyword := next((key for key in _UNENFORCEABLE if key in schema), None):
        raise UnenforceableError(f"the keyword {keyword} is not supported")
    if not all(isinstance(schema.get(key, []), list) for key in ("allOf", "anyOf", "oneOf", "enum", "required")):
        raise UnenforceableError("allOf, anyOf, oneOf, enum and required must be lists")
    referred = [resolve(schema["$ref"], root)] if "$ref" in schema else []
    choices = [[part] for part in referred + schema.get("allOf", [])]
    branches = [[schema]]
    for options in choices + [schema[key] for key in ("anyOf", "oneOf") if key in schema]:
        others = [branch for option in options for branch in _branches(option, root, depth + 1, visits)]
        branches = [first + second for first, second in product(branches, others)]
        if len(branches) > _MOST_BRANCHES:
            raise UnenforceableError("a schema has too many alternatives")
    return branches


def _types(branch: list[dict[str, Any]]) -> set[str]:
    types = {"string", "integer", *_OTHER_TYPES}
    for node in branch:
        if "type" in node:
            declared = set(map(str, node["type"] if isinstance(node["type"], list) else [node["type"]]))
            types &= declared | {"integer"} if "number" in declared else declared
        if (values := _listed(node)) is not None:
            types &= set(map(type_of, values))
    return types


def _listed(node: dict[str, Any]) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def _string_terminal(branch: list[dict[str, Any]]) -> str:
    """Empty for any text."""
    limits = []
    for node in branch:
        if (values := _listed(node)) is not None:
            limits.append(" | ".join(literal(value) for value in values if isinstance(value, str)))
        if "pattern" in node:
            limits.append(_containing(str(node["pattern"])))
        if str(node.get("format")) in FORMATS:
            limits.append(regex(FORMATS[node["format"]]))
        if "minLength" in node or "maxLength" in node:
            least, most = node.get("minLength", 0), node.get("maxLength", "")
            if not (str(least) + str(most)).isdecimal():
                raise UnenforceableError("minLength and maxLength must be whole numbers")
            limits.append(f"/(?s:.){{{least},{most}}}/")
    return " & ".join(f"({limit})" for limit in limits)


def _containing(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. Each outermost alternative has its own anchors."""
    options: list[list[str]] = [[]]
    depth, in_class, characters = 0, False, iter(pattern)
    for character in characters:
        atom = character + next(characters, "") if character == "\\" else character
        in_class = atom != "]" if in_class else atom == "["
        depth += 0 if in_class else (atom == "(") - (atom == ")")
        if atom == "|" and not depth and not in_class:
            options.append([])
        else:
            options[-1].append(atom)
    terminals = []
    for atoms in options:
        start, end = atoms[:1] == ["^"], atoms[-1:] == ["$"]
        terminals.append("TEXT " * (not start) + regex("".join(atoms[start : len(atoms) - end])) + " TEXT" * (not end))
    return " | ".join(terminals)


def _alone(schema: Any, root: Any) -> dict[str, Any]:
    """A parameter's schema without its strings, with whatever it refers to."""

    def rebased(node: dict[str, Any]) -> dict[str, Any]:
        local = isinstance(node.get("$ref"), str) and node["$ref"].startswith("#")
        node = {key: value for key, value in node.items() if key not in ("$id", "$schema")}
        return node | {"$ref": "#/$defs/root" + node["$ref"][1:]} if local else node

    alone = {"type": _OTHER_TYPES, "allOf": [rewritten(schema, rebased)]}
    return alone | {"$defs": {"root": rewritten(root, rebased)}} if '"$ref"' in json.dumps(schema) else alone


def _value(name: str, schema: Any, root: Any) -> list[str]:
    """Rules for all that follows a parameter's opening tag."""
    branches = _branches(schema, root)
    bare = [_string_terminal(branch) for branch in branches if "string" in _types(branch)]
    if "" in bare:  # any text is right, as a string if as nothing else
        return [f"{name}: any_value"]
    for word, spelling in PYTHON_WORDS.items():
        value = json.loads(spelling)
        for branch in (branch for branch in branches if type_of(value) in _types(branch)):
            bare += [literal(word)] * all(any(item is value for item in _listed(node) or [value]) for node in branch)
    rules, options = [], []
    if bare:
        rules.append(f"{name.upper()}: (({' | '.join(bare)}) & NO_TAG) {_CLOSE}")
        options.append(name.upper())
    if any(_types(branch) - {"string"} for branch in branches):
        rules.append(f"{name}_json: {json_rule(_alone(schema, root), **CALL_SPACING)}")
        options.append(f"{name}_json {_CLOSE}")
    if not options:
        raise UnenforceableError("no value fits one of its parameters")
    return [f'{name}: "\\n" ({" | ".join(options)})', *rules]


def _parameters(name: str, branch: list[dict[str, Any]], root: Any) -> list[str]:
    """Each parameter at most once, in any order."""
    declared = [node["properties"] for node in branch if "properties" in node]
    if not all(isinstance(properties, dict) for properties in declared):
        raise UnenforceableError("properties must be an object")
    required = [str(key) for node in branch for key in node.get("required", [])]
    keys = list(dict.fromkeys([key for properties in declared for key in properties] + required))
    if not declared and not keys and all(node.get("additionalProperties", True) in (True, {}) for node in branch):
        return [f"{name}: any_parameters"]
    rules, items = [], []
    for n, key in enumerate(keys):
        if not key or key != key.strip() or ">" in key or "\n" in key:
            raise UnenforceableError(f"the parameter's name {key[:40]!r} cannot be written in a call")
        parts = [node.get("properties", {}).get(key, node.get("additionalProperties", True)) for node in branch]
        rules += _value(f"{name}_{n}", {"allOf": parts}, root)
        _check_length(rules)
        items.append(f'"<parameter=" {literal(key + ">")} {name}_{n}')
    if len(keys) > _MOST_UNORDERED or not keys:
        ordered = [f"({item}){'' if key in required else '?'}" for key, item in zip(keys, items, strict=True)]
        return [f"{name}: {' '.join(ordered) or literal('')}", *rules]
    # The required ones have the low bits of the rule's parameter.
    items = [item for _, item in sorted(zip(keys, items, strict=True), key=lambda pair: pair[0] not in required)]
    done = f" %if is_ones([0:{len(set(required))}])" if required else ""
    options = [f"{item} {name}_rest::set_bit({n}) %if bit_clear({n})" for n, item in enumerate(items)]
    return [f"{name}: {name}_rest::0x0", f'{name}_rest::_: ""{done}\n | ' + "\n | ".join(options), *rules]


def tool_rules(name: str, parameters: Any) -> list[str]:
    """The rule `name` matches the parameters of a call that fits the schema."""
    branches = [branch for branch in _branches(parameters, parameters) if "object" in _types(branch)]
    if not branches:
        raise UnenforceableError("its parameters are not an object")
    rules = [f"{name}: " + " | ".join(f"{name}_{n}" for n in range(len(branches)))]
    for n, branch in enumerate(branches):
        rules += _parameters(f"{name}_{n}", branch, parameters)
        _check_length(rules)
    return rules


def _check_length(rules: list[str]) -> None:
    if len(rules) > 4 * _MOST_BRANCHES or sum(map(len, rules)) > _MOST_CHARACTERS:
        raise UnenforceableError("the schema is too large")
