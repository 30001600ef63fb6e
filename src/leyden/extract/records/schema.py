"""The JSON Schema of a user's record, and the columns that follow from it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jsonschema_rs

from leyden.errors import LeydenError
from leyden.files import read_text

MOST_SCHEMA_MIB = 1
MOST_NESTING = 32
PLACE = "#/$defs/record"  # of the user's schema, within that of a reply
_DATA_KEYWORDS = ("const", "enum", "default", "examples")  # whose values are no schemas
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_MOST_COLUMN_DEPTH = 4


def read_json(path: Path, what: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no number")

    try:
        return json.loads(read_text(path, what, MOST_SCHEMA_MIB), parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise LeydenError(f"The {what} {path} is not JSON: {error}.") from None


def _moved(node: Any, depth: int = 0) -> Any:
    """With its references as they must be once it lies at PLACE."""
    if depth > MOST_NESTING:
        raise ValueError(f"it nests deeper than the limit of {MOST_NESTING} levels")
    if isinstance(node, list):
        return [_moved(item, depth + 1) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {}
    for key, value in node.items():
        if key == "$ref":
            if not (value == "#" or str(value).startswith("#/")):
                raise ValueError(f"its $ref {value} does not point into the file itself")
            moved[key] = PLACE + value[1:]
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            moved[key] = {name: _moved(schema, depth + 1) for name, schema in value.items()}
        elif key not in ("$id", "$schema"):
            moved[key] = value if key in _DATA_KEYWORDS else _moved(value, depth + 1)
    return moved


def _no_fetching(address: str) -> NoReturn:
    raise LookupError(address)


@dataclass(frozen=True)
class RecordSchema:
    source: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "RecordSchema":
        source = read_json(path, "schema")
        if not (isinstance(source, dict) and isinstance(source.get("properties"), dict) and source["properties"]):
            example = '{"type": "object", "properties": {"fee": {"type": "number"}}}'
            raise LeydenError(f"The schema {path} must describe one record by its properties, as in {example}.")
        schema = cls(source)
        try:
            _ = schema.for_a_reply, schema._validator
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise LeydenError(f"The schema {path} cannot be used: {str(error).splitlines()[0]}.") from None
        return schema

    @cached_property
    def _validator(self) -> Any:
        return jsonschema_rs.validator_for(self.source, validate_formats=True, retriever=_no_fetching)

    @cached_property
    def for_a_reply(self) -> dict[str, Any]:
        """A model that may add fields of its own does, so it may not."""
        moved: dict[str, Any] = _moved(self.source)
        return {"type": "object", "additionalProperties": False} | moved

    @property
    def title(self) -> str:
        return str(self.source.get("title") or "Record")[:64]

    @property
    def descriptions(self) -> set[str]:
        return {
            text.lower()
            for _, node in self._fields(self.source, ())
            if isinstance(text := node.get("description"), str)
        }

    def violation(self, record: object) -> str | None:
        error = next(self._validator.iter_errors(record), None)
        return error and f"{'.'.join(map(str, error.instance_path)) or 'it'}: {error.message}"

    @cached_property
    def columns(self) -> list[tuple[str, ...]]:
        """The path of each field. Those of an object inside have their own."""
        return [path for path, _ in self._fields(self.source, ())]

    def _fields(self, node: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
        for name, field in node["properties"].items():
            inner = self._object_in(field) if len(path) < _MOST_COLUMN_DEPTH else None
            if inner:
                yield from self._fields(inner, (*path, name))
            else:
                yield (*path, name), field if isinstance(field, dict) else {}

    def _object_in(self, field: Any) -> dict[str, Any] | None:
        """The schema of the object that a field holds, if it can hold nothing else but null."""
        for _ in range(MOST_NESTING):
            if not isinstance(field, dict):
                break
            branches = field.get("anyOf") or field.get("oneOf") or field.get("allOf") or []
            branches = [branch for branch in branches if branch != {"type": "null"}]
            if field.get("properties"):
                return field
            if "$ref" in field:
                steps, field = field["$ref"].split("/")[1:], self.source
                for step in steps:
                    field = field.get(step) if isinstance(field, dict) else None
            else:
                field = branches[0] if len(branches) == 1 else None
        return None


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no list, object or null, with the name of its field."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from leaves(inner, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, path)
    elif value is not None and value != "":
        yield path, value


def cell(record: dict[str, Any], path: tuple[str, ...]) -> object:
    """A field's value, for a spreadsheet."""
    value: Any = record
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    if isinstance(value, list) and all(isinstance(item, str) and ";" not in item for item in value):
        return "; ".join(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value


def in_words(record: dict[str, Any]) -> str:
    return "; ".join(
        f"{name}: {value if isinstance(value, str) else json.dumps(value)}" for name, value in leaves(record)
    )
