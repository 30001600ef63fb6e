"""A scripted agent session: two conversations take turns, each in tool loops between a user's requests.

The prose comes from the Python language reference, cut up by a seeded generator.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

_WORDS = " ".join(dict.fromkeys(topics.values())).split()
_TOOLS = ("read_file", "search", "list_folder", "run_tests", "write_file", "fetch_page")
_CALLS_A_REQUEST = ((3, 2, 2), (2, 4, 1))  # for each conversation; an answer follows each loop


@dataclass(frozen=True)
class Turn:
    body: dict[str, Any]  # the request's messages and tools
    reply: str  # as the model would write it, after the prompt's "<think>\n"
    by_user: bool  # a person sends it, and not a tool


def prose(rng: random.Random, words: int) -> str:
    start = rng.randrange(len(_WORDS) - words)
    return " ".join(_WORDS[start : start + words])


def _conversation(rng: random.Random, system: str, tools: list[Any], loops: tuple[int, ...]) -> Iterator[Turn]:
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}]
    for calls in loops:
        messages.append({"role": "user", "content": prose(rng, 30)})
        for step in range(calls + 1):
            body, thought = {"messages": list(messages), "tools": tools}, prose(rng, 25) + "\n"
            if step == calls:
                answer = prose(rng, 25)
                yield Turn(body, f"{thought}</think>\n{answer}", step == 0)
                messages.append({"role": "assistant", "reasoning_content": thought, "content": answer})
                continue
            name, query, id = rng.choice(_TOOLS), prose(rng, 3), f"call_{len(messages)}"
            written = (
                f"<tool_call>\n<function={name}>\n<parameter=query>\n{query}\n</parameter>\n</function>\n</tool_call>"
            )
            yield Turn(body, f"{thought}</think>\n{written}\n", step == 0)
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps({"query": query})}}
            messages.append({"role": "assistant", "reasoning_content": thought, "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": id, "content": prose(rng, rng.randrange(40, 260))})


def session() -> list[Turn]:
    """20 turns."""
    rng = random.Random(0)
    tools = []
    for name in _TOOLS:
        parameters = {"type": "object", "properties": {"query": {"type": "string", "description": prose(rng, 15)}}}
        function = {"name": name, "description": prose(rng, 40), "parameters": parameters | {"required": ["query"]}}
        tools.append({"type": "function", "function": function})
    system = prose(rng, 400)
    conversations = [_conversation(rng, system, tools, loops) for loops in _CALLS_A_REQUEST]
    return [turn for pair in zip(*conversations, strict=True) for turn in pair]
