"""Examples of what to draw from a text. A wrong one would teach the model wrongly, so each is checked."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from leyden.errors import LeydenError
from leyden.extract.quotes import Quotable
from leyden.extract.records.schema import MOST_SCHEMA_MIB, RecordSchema, read_json
from leyden.files import read_text
from leyden.lab.settings import parse

MOST_EXAMPLES = 32


class _Found(BaseModel):
    model_config = ConfigDict(extra="forbid")

    evidence: str
    record: dict[str, Any]


class Example(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: str
    records: list[_Found]


def _entries(path: Path) -> list[Any]:
    """One array, one object, or an object on each line."""
    lines = [line for line in read_text(path, "file of examples", MOST_SCHEMA_MIB).split("\n") if line.strip()]
    try:
        given = [json.loads(line) for line in lines]
    except (ValueError, RecursionError):
        given = [read_json(path, "file of examples")]
    return given[0] if len(given) == 1 and isinstance(given[0], list) else given


def read_examples(path: Path, schema: RecordSchema) -> list[Example]:
    entries = _entries(path)
    if not 0 < len(entries) <= MOST_EXAMPLES:
        raise LeydenError(f"{path} has {len(entries)} examples, and must have from 1 to {MOST_EXAMPLES}.")
    examples = []
    for number, entry in enumerate(entries, 1):
        where = f"{path}, example {number}"
        example = parse(Example, entry, where)
        for found in example.records:
            if violation := schema.violation(found.record):
                raise LeydenError(f"{where}: a record does not fit the schema ({violation}).")
            if not Quotable(example.text).locate(found.evidence):
                raise LeydenError(f"{where}: the evidence {found.evidence[:60]!r} is not in its text.")
        examples.append(example)
    return examples
