"""Replies from a running server."""

import asyncio
from dataclasses import replace

from leyden.cli.chatting.display import Display
from leyden.client.http import Client
from leyden.client.reply import Json, Reply, count, dig
from leyden.client.runtime import model_cards
from leyden.client.target import Target
from leyden.errors import LeydenError, RequestError
from leyden.hub.downloaded import listed, only_match
from leyden.lab.report.text import printable

_REPORT_PROGRESS = ("leyden", "llamacpp")  # by `owned_by`. Others may refuse a field that they do not know


class Server:
    def __init__(self, target: Target, settings: Json) -> None:
        """The target's model may be a part of a name, or absent where there is only one."""
        cards = asyncio.run(_cards(target))
        names = [card["id"] for card in cards]
        if target.model is None and len(names) != 1:
            served = f"several models, so choose one with --model: {listed(names)}" if names else "no model"
            raise LeydenError(printable(f"{target.url} serves {served}."))
        model = names[0] if target.model is None else only_match(target.model, names) or target.model
        self._target = replace(target, model=model)
        self._settings = {name: value for name, value in settings.items() if value is not None}
        if dig(cards, 0, "owned_by") in _REPORT_PROGRESS:
            self._settings["return_progress"] = True

    def answer(self, messages: list[dict[str, str]], display: Display) -> None:
        reply = asyncio.run(self._generate(messages, display))
        if reply.error:
            raise RequestError(printable(f"{self._target.url}: {reply.error}"))
        place = f"{self._target.model} at {self._target.url}"
        if reply.cached_tokens:
            place = f"{reply.cached_tokens:,} prompt tokens cached; {place}"
        display.finish(reply.output_tokens or len(reply.chunks), reply.finish, place)

    async def _generate(self, messages: list[dict[str, str]], display: Display) -> Reply:
        def watch(reply: Reply, event: Json) -> None:
            reasoning, text = reply.reasoning[len(display.reasoning) :], reply.text[len(display.content) :]
            progress = event.get("prompt_progress")
            if reasoning or text:
                display.add(reasoning, text)
            elif total := count(dig(progress, "total")):
                loaded = dig(progress, "model_state") in (None, "loaded")
                doing = "Reading the prompt" if loaded else "Loading the model"
                display.progress(count(dig(progress, "processed")) or 0, total, doing)

        async with Client(self._target) as client:
            return await client.generate({"messages": messages} | self._settings, watch=watch)


async def _cards(target: Target) -> list[Json]:
    async with Client(target) as client:
        return await model_cards(client)
