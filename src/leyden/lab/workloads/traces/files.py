"""Reads a trace: an entry on each line, or all of them as one array."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from leyden.errors import LeydenError
from leyden.files import read_lines
from leyden.lab.workloads.traces.forms import Translator
from leyden.lab.workloads.traces.line import MOST_SPAN_DAYS, TraceLine

MOST_TRACE_MIB = 2048
MOST_LINES = 1_000_000
MOST_NESTING = 200
_MOST_NAMED_FIELDS = 12
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class TraceFile:
    lines: list[TraceLine]
    notes: list[str]


def _nesting(value: object) -> int:
    """Level by level, since recursion is what the limit guards against."""
    level = [value]
    depth = 0
    while containers := [item for item in level if isinstance(item, dict | list)]:
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
        depth += 1
    return depth


def _value_at(text: str, start: int, where: str, first_line: int) -> tuple[Any, int]:
    """And where the white space after it ends."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) > MOST_NESTING and _nesting(value) > MOST_NESTING:
            raise RecursionError
    except json.JSONDecodeError as error:
        line = f"line {first_line + error.lineno - 1}, " if "\n" in text else ""
        raise LeydenError(f"{where}, {line}column {error.colno}, is not JSON ({error.msg}).") from None
    except ValueError:
        raise LeydenError(f"{where} holds a number that is too long.") from None
    except RecursionError:
        raise LeydenError(f"{where} nests deeper than the limit of {MOST_NESTING} levels.") from None
    return value, _after_space(text, end)


def _after_space(text: str, place: int) -> int:
    found = _SPACE.match(text, place)
    return found.end() if found else place


def _spread_over_lines(text: str, path: Path, first_line: int) -> Iterator[tuple[Any, str]]:
    """The items of an array, or objects that are indented. One at a time, so that only those wanted are parsed."""
    in_an_array = text.startswith("[")
    place = _after_space(text, 1) if in_an_array else 0
    number = 0
    while place < len(text) and text[place] != "]":
        number += 1
        value, place = _value_at(text, place, f"{path}, entry {number}", first_line)
        yield value, f"{path}, entry {number}"
        place = _after_space(text, place + text.startswith(",", place))
    if text[place:].rstrip() != "]" * in_an_array:
        raise LeydenError(f"{path} is not one whole array: it is cut short, or goes on after its end.")


def _entries(path: Path) -> Iterator[tuple[Any, str]]:
    """Each with its place, for messages."""
    lines = read_lines(path, "trace", MOST_TRACE_MIB)
    is_first = True
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()):
            continue
        if is_first and (text.startswith("[") or text == "{"):
            yield from _spread_over_lines("".join(chain([line.lstrip()], lines)), path, number)
            return
        is_first = False
        value, end = _value_at(text, 0, f"{path}, line {number}", number)
        if text[end:] not in ("", ","):
            raise LeydenError(f"{path}, line {number}, goes on after its entry; a trace has one on each line.")
        yield value, f"{path}, line {number}"


def read_trace(path: Path, first: int | None = None) -> TraceFile:
    translator = Translator()
    translated = (line for entry, where in _entries(path) for line in translator.lines(entry, where))
    lines = list(islice(translated, min(first, MOST_LINES + 1) if first else MOST_LINES + 1))
    if not lines:
        raise LeydenError(f"The trace {path} is empty, or holds no request.")
    if len(lines) > MOST_LINES:
        raise LeydenError(f"The trace {path} has over {MOST_LINES:,} requests.")
    times = [line.timestamp for line in lines if line.timestamp is not None]
    if times and max(times) - min(times) > MOST_SPAN_DAYS * 86_400_000:
        raise LeydenError(f"The timestamps of {path} span over {MOST_SPAN_DAYS} days; they should be milliseconds.")
    notes = sorted(translator.notes)
    if unused := sorted(translator.unused):
        names = ", ".join(name[:40] for name in unused[:_MOST_NAMED_FIELDS])
        notes.append(
            f"These fields of the trace are not used: {names}{' and more' * bool(unused[_MOST_NAMED_FIELDS:])}."
        )
    return TraceFile(lines, notes)
