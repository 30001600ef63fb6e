"""Traces in Mooncake's JSONL, as AIPerf reads them. `route` is an addition, for the payloads of other APIs."""

import json
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from leyden.client.reply import CHAT, COMPLETIONS, RESPONSES, ROUTES, Json
from leyden.errors import LeydenError
from leyden.files import read_lines
from leyden.lab.settings import Settings, Tokens, parse

BLOCK_TOKENS = 512
MOST_TRACE_MIB = 2048
MOST_LINES = 1_000_000
MOST_NESTING = 200
MOST_SPAN_DAYS = 30
_INPUTS = ("input_length", "text_input", "messages", "payload")


class TraceLine(Settings):
    model_config = ConfigDict(extra="ignore")

    input_length: Tokens | None = None
    hash_ids: list[int] | None = None
    text_input: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    payload: dict[str, Any] | None = None
    route: str | None = None
    output_length: int | None = Field(None, ge=0, le=1 << 22)
    timestamp: float | None = None
    delay: float | None = Field(None, ge=0, le=MOST_SPAN_DAYS * 86_400_000)
    session_id: str | None = None
    extra: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        given = [name for name in _INPUTS if getattr(self, name) is not None]
        if len(given) != 1:
            raise ValueError(f"it needs exactly one of {', '.join(_INPUTS)}, and has {' and '.join(given) or 'none'}")
        for name, needs in (("hash_ids", "input_length"), ("tools", "messages"), ("route", "payload")):
            if getattr(self, name) and given != [needs]:
                raise ValueError(f"{name} goes only with {needs}")
        if self.path not in ROUTES:
            raise ValueError(f"route must be one of {', '.join(ROUTES)}")
        if not all("role" in message for message in self.messages or ()):
            raise ValueError("every message needs a role")
        if "messages" in (self.extra or ()):
            raise ValueError("extra cannot hold messages")
        return self

    @property
    def path(self) -> str:
        if self.route:
            return self.route
        fields = self.payload or {}
        if "prompt" in fields:
            return COMPLETIONS
        return RESPONSES if "input" in fields else CHAT

    @property
    def continues(self) -> bool:
        """It gives only a new message, which follows its session's history."""
        return self.payload is None and self.messages is None and not self.hash_ids

    def prompt(self) -> Json:
        """Of a line that spells it out."""
        if self.payload is not None:
            return self.payload
        messages = self.messages or [{"role": "user", "content": self.text_input}]
        return {"messages": messages} | ({"tools": self.tools} if self.tools else {})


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


def _line(text: str, where: str) -> TraceLine:
    try:
        given = json.loads(text.strip())
        if text.count("[") + text.count("{") > MOST_NESTING and _nesting(given) > MOST_NESTING:
            raise RecursionError
    except json.JSONDecodeError as error:
        raise LeydenError(
            f"{where}, column {error.colno}, is not JSON ({error.msg}); a trace has one object a line."
        ) from None
    except ValueError:
        raise LeydenError(f"{where} holds a number that is too long.") from None
    except RecursionError:
        raise LeydenError(f"{where} nests deeper than the limit of {MOST_NESTING} levels.") from None
    if not isinstance(given, dict):
        raise LeydenError(f"{where} is not an object; a trace has one object a line.")
    return parse(TraceLine, given, where)


def read_trace(path: Path, first: int | None = None) -> list[TraceLine]:
    numbered = enumerate(read_lines(path, "trace", MOST_TRACE_MIB), 1)
    not_blank = ((n, text) for n, text in numbered if text.strip())
    most = min(first, MOST_LINES + 1) if first else MOST_LINES + 1
    lines = [_line(text, f"{path}, line {n}") for n, text in islice(not_blank, most)]
    if not lines:
        raise LeydenError(f"The trace {path} is empty.")
    if len(lines) > MOST_LINES:
        raise LeydenError(f"The trace {path} has over {MOST_LINES:,} requests.")
    times = [line.timestamp for line in lines if line.timestamp is not None]
    if times and max(times) - min(times) > MOST_SPAN_DAYS * 86_400_000:
        raise LeydenError(f"The timestamps of {path} span over {MOST_SPAN_DAYS} days; they should be milliseconds.")
    return lines
