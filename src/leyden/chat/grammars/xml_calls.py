"""Lark rules for the calls of one tool, in the form that `xml_calls` reads: strings bare, and other values as JSON."""

import json
from collections.abc import Iterator
from itertools import chain, count, product
from typing import Any, TypeAlias

from leyden.chat.grammars.formats import FORMATS
from leyden.chat.grammars.patterns import outermost_alternatives
from leyden.chat.grammars.structure import CALL_SPACING, UnenforceableError, json_rule, literal, regex
from leyden.chat.parsing.arguments import PYTHON_WORDS
from leyden.chat.schemas import listed_values, possible_types, resolve, rewritten, type_of


def _text_without(tag: str) -> str:
    """A pattern without a complement: with one, llguidance runs out of fuel beside any long maxLength."""
    rest = tag.removeprefix("<")
    begun = "<(?:" + "|".join(rest[:length] for length in range(1, len(rest))) + ")?"
    broken_off = "<(?:" + "|".join(f"{rest[:at]}[^<{rest[at]}]" for at in range(len(rest))) + ")"
    return f"(?:[^<]|(?:{begun})*{broken_off})*(?:{begun})*"


# A bare value ends at the first tag at which the reader could end it.
SHARED_RULES = (
    f"NO_TAG: {regex(_text_without('</parameter>'))}"
    + r"""
any_text[lazy]: "\n</parameter>" | "\n" TEXT ("\n</parameter>" | "</parameter>\n")
any_value: any_text "\n"?
any_parameters: ("<parameter=" /[^<>\s]{1,256}/ ">" any_value)*
"""
)
_CLOSE = r'"\n</parameter>\n"'
_MOST_UNORDERED = 64  # the bits in a rule's parameter
_MOST_BRANCHES = 512
_MOST_CHARACTERS = 4 << 20
_OTHER_TYPES = ["object", "array", "number", "boolean", "null"]

_Branch: TypeAlias = list[dict[str, Any]]  # plain schemas that must all hold


def _branches(schema: Any, root: Any, depth: int = 0, visits: Iterator[int] | None = None) -> list[_Branch]:
    """The schema as alternatives, with its references and combinations multiplied out."""
    visits = visits or count()
    if next(visits) > _MOST_BRANCHES:
        raise UnenforceableError("a schema has too many alternatives")
    if isinstance(schema, bool):
        return [[]] if schema else []  # one branch that asks nothing, or none
    if not isinstance(schema, dict) or depth > 32:
        raise UnenforceableError("a schema is not an object, or a $ref leads nowhere or in a circle")
    if not all(isinstance(schema.get(key, []), list) for key in ("allOf", "anyOf", "oneOf", "enum", "required")):
        raise UnenforceableError("allOf, anyOf, oneOf, enum and required must be lists")
    referred = [resolve(schema["$ref"], root)] if "$ref" in schema else []
    # One option of each choice must hold. What `$ref` and `allOf` demand is a choice with a single option.
    choices = [[part] for part in referred + schema.get("allOf", [])]
    choices += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
    branches = [[schema]]
    for options in choices:
        others = [branch for option in options for branch in _branches(option, root, depth + 1, visits)]
        branches = [first + second for first, second in product(branches, others)]
        if len(branches) > _MOST_BRANCHES:
            raise UnenforceableError("a schema has too many alternatives")
    return branches


def _string_terminal(branch: _Branch) -> str:
    """Empty for any text."""
    limits = []
    for node in branch:
        if (values := listed_values(node)) is not None:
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
    terminals = []
    for atoms in outermost_alternatives(pattern):
        before, after = "TEXT ", " TEXT"
        if atoms[:1] == ["^"]:
            before = ""
            atoms.pop(0)
        if atoms[-1:] == ["$"]:
            after = ""
            atoms.pop()
        terminals.append(before + regex("".join(atoms)) + after)
    return " | ".join(terminals)


def _without_strings(schema: Any, root: Any) -> dict[str, Any]:
    """A parameter's schema for its values that are written as JSON. It stands alone, with whatever it refers to."""

    def rebased(node: dict[str, Any]) -> dict[str, Any]:
        node = {key: value for key, value in node.items() if key not in ("$id", "$schema")}
        reference = node.get("$ref")
        if isinstance(reference, str) and reference.startswith("#"):
            node["$ref"] = "#/$defs/root" + reference[1:]
        return node

    alone: dict[str, Any] = {"type": _OTHER_TYPES, "allOf": [rewritten(schema, rebased)]}
    if '"$ref"' in json.dumps(schema):
        alone["$defs"] = {"root": rewritten(root, rebased)}
    return alone


def _admits(branch: _Branch, value: bool | None) -> bool:
    if type_of(value) not in possible_types(branch):
        return False
    # By identity, since 1 == True.
    return all(any(item is value for item in listed) for listed in map(listed_values, branch) if listed)


def _value(name: str, schema: Any, root: Any) -> list[str]:
    """Rules for all that follows a parameter's opening tag."""
    branches = _branches(schema, root)
    bare = [_string_terminal(branch) for branch in branches if "string" in possible_types(branch)]
    if "" in bare:  # any text is right, as a string if as nothing else
        return [f"{name}: any_value"]
    for word, spelling in PYTHON_WORDS.items():
        value = json.loads(spelling)
        bare += [literal(word) for branch in branches if _admits(branch, value)]
    rules, options = [], []
    if bare:
        rules.append(f"{name.upper()}: (({' | '.join(bare)}) & NO_TAG) {_CLOSE}")
        options.append(name.upper())
    if any(possible_types(branch) - {"string"} for branch in branches):
        rules.append(f"{name}_json: {json_rule(_without_strings(schema, root), **CALL_SPACING)}")
        options.append(f"{name}_json {_CLOSE}")
    if not options:
        raise UnenforceableError("no value fits one of its parameters")
    return [f'{name}: "\\n" ({" | ".join(options)})', *rules]


def _parameters(name: str, branch: _Branch, root: Any) -> list[str]:
    """Each parameter at most once."""
    declared = [node["properties"] for node in branch if "properties" in node]
    if not all(isinstance(properties, dict) for properties in declared):
        raise UnenforceableError("properties must be an object")
    required = [str(key) for node in branch for key in node.get("required", [])]
    keys = list(dict.fromkeys(chain(*declared, required)))
    is_closed = any(node.get("additionalProperties") is False and "patternProperties" not in node for node in branch)
    if not declared and not keys and not is_closed:
        return [f"{name}: any_parameters"]

    value_rules = []
    parameters = {}  # what matches each, by its key
    for n, key in enumerate(keys):
        if not key or key != key.strip() or ">" in key or "\n" in key:
            raise UnenforceableError(f"the parameter's name {key[:40]!r} cannot be written in a call")
        schemas = [node.get("properties", {}).get(key, node.get("additionalProperties", True)) for node in branch]
        if key not in required and not any(map(possible_types, _branches({"allOf": schemas}, root))):
            continue  # no value fits, so it is never written
        value_rules += _value(f"{name}_{n}", {"allOf": schemas}, root)
        _check_length(value_rules)
        parameters[key] = f'"<parameter=" {literal(key + ">")} {name}_{n}'
    arrange = _in_any_order if 0 < len(parameters) <= _MOST_UNORDERED else _in_order
    return arrange(name, parameters, set(required)) + value_rules


def _in_order(name: str, parameters: dict[str, str], required: set[str]) -> list[str]:
    items = [f"({parameter})" if key in required else f"({parameter})?" for key, parameter in parameters.items()]
    return [f"{name}: {' '.join(items) or literal('')}"]


def _in_any_order(name: str, parameters: dict[str, str], required: set[str]) -> list[str]:
    """The rule carries a bit for each parameter that has been written. The required ones have the low bits."""
    keys = sorted(parameters, key=lambda key: key not in required)
    may_end = f" %if is_ones([0:{len(required)}])" if required else ""
    options = [f'""{may_end}']
    for bit, key in enumerate(keys):
        options.append(f"{parameters[key]} {name}_rest::set_bit({bit}) %if bit_clear({bit})")
    return [f"{name}: {name}_rest::0x0", f"{name}_rest::_: " + "\n | ".join(options)]


def tool_rules(name: str, parameters: Any) -> list[str]:
    """The rule `name` matches the parameters of a call that fits the schema."""
    branches = [branch for branch in _branches(parameters, parameters) if "object" in possible_types(branch)]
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
