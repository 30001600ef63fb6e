"""Whether a server works, judged by effect: servers take fields that they ignore, and state limits that they lack."""

from collections.abc import Awaitable, Callable, Iterable
from typing import get_args

from leyden.client.http import Client
from leyden.client.runtime import Runtime
from leyden.lab.guard import basics
from leyden.lab.guard.caching import RepeatTests
from leyden.lab.guard.depths import DepthTests
from leyden.lab.guard.outcomes import Failed, Passed, Unsupported
from leyden.lab.guard.server import GuardSettings, ItemName, ServerUnderTest
from leyden.lab.records.schema import Item
from leyden.progress import Progress

__all__ = ["ITEMS", "GuardSettings", "disqualifying", "guard"]

ITEMS: tuple[str, ...] = get_args(ItemName)
_HINTS = {
    "json": "See the server's settings for structured output.",
    "tools": "The server needs a template that knows tools, and a parser for this model's calls.",
    "context": "Set the server's context length, and have clients keep within it.",
    "recall": "Give the server a longer context.",
    "cache": "Turn on the server's prefix cache, and its report of cached tokens.",
    "repeat-cached": "Turn on the server's prefix cache to test this.",
}


async def guard(
    client: Client, runtime: Runtime, settings: GuardSettings, progress: Progress, least_depth: int = 0
) -> list[Item]:
    server = ServerUnderTest(client, runtime, settings, least_depth)
    depths = DepthTests(server)
    repeats = RepeatTests(server, depths)
    tests: dict[str, Callable[[], Awaitable[Passed]]] = {
        "answer": lambda: basics.answer(server),
        "json": lambda: basics.schema(server),
        "tools": lambda: basics.tools(server),
        "usage": lambda: basics.usage(server),
        "context": depths.context,
        "recall": depths.recall,
        "cache": repeats.cache,
        "repeat-cached": repeats.same_when_cached,
        "repeat-loaded": repeats.same_under_load,
    }
    items = []
    for name in ITEMS:
        if settings.only and name not in settings.only:
            continue
        progress.step(f"guard: {name}")
        hint = runtime.dialect.hints.get(name) or _HINTS.get(name)
        try:
            passed = await tests[name]()
            items.append(Item(name=name, status="pass", cause=passed.cause, facts=passed.facts))
        except Unsupported as lack:
            items.append(Item(name=name, status="not supported", cause=str(lack), hint=hint))
        except Failed as fault:
            items.append(Item(name=name, status="fail", cause=str(fault), hint=fault.hint or hint, blames=fault.blames))
    return items


def disqualifying(items: Iterable[Item]) -> list[Item]:
    """The failures that make a server unfit to measure. Nearly every runtime's replies change with cache or load."""
    return [item for item in items if item.status == "fail" and not item.name.startswith("repeat-")]
