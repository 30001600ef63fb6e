"""The short guard with which `leyden up` tests a server before calling it ready."""

from dataclasses import replace

from leyden.client.http import Client
from leyden.client.runtime import identify
from leyden.client.target import Target
from leyden.errors import LeydenError
from leyden.lab.guard import GuardSettings, guard
from leyden.progress import Progress


async def guard_new_server(target: Target, workers: list[str], progress: Progress) -> None:
    """A model that is too weak for an item is a warning. Behind a router, each worker answers for itself too."""
    thorough = GuardSettings(
        only=["answer", "json", "tools", "usage", "context", "recall"], patience=10, max_tokens=1024
    )
    brief = GuardSettings(only=["usage"])
    for n, url in enumerate([*workers, target.url]):
        async with Client(replace(target, url=url, silence=900)) as client:
            runtime = await identify(client)
            for item in await guard(client, runtime, thorough if n == 0 else brief, progress):
                finding = f"{item.name}: {item.cause} {item.hint or ''}"
                if item.blames == "server":
                    raise LeydenError(f"The server at {url} fails the guard's item {finding}")
                if item.status != "pass":
                    progress.say(f"Warning: {finding}")
    progress.say("The guard found no fault in the server.")
