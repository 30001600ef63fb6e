"""Puts the results of parallel calls in the order of the calls. Most templates show no ids to pair them by."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from leyden.chat.content import Content, Omission
from leyden.chat.messages import Message

Numbered: TypeAlias = tuple[int, Message]  # with its index in the conversation as it was sent
_MISSING = Content("[This call has no result.]", "", [Omission("a note stands for the missing result of a call")])


def in_order_of_calls(messages: Sequence[Message]) -> list[Numbered]:
    ordered: list[Numbered] = []
    for exchange in _exchanges(messages):
        calls = [call.id for _, message in exchange for call in message.tool_calls or ()]
        places = [at for at, (_, message) in enumerate(exchange) if message.role == "tool"]
        results = [exchange[at] for at in places]
        arranged = _arranged(calls, results)
        if arranged == results:
            ordered += exchange
        else:
            others = [numbered for numbered in exchange[places[0] :] if numbered[1].role != "tool"]
            ordered += [*exchange[: places[0]], *arranged, *others]
    return ordered


def _exchanges(messages: Sequence[Message]) -> Iterator[list[Numbered]]:
    """The assistant's messages in a row, with all that follows until it speaks again."""
    exchange: list[Numbered] = []
    for index, message in enumerate(messages):
        if message.role == "assistant" and exchange and exchange[-1][1].role != "assistant":
            yield exchange
            exchange = []
        exchange.append((index, message))
    yield exchange


def _arranged(calls: list[str | None], results: list[Numbered]) -> list[Numbered]:
    """A result whose id names no call takes the first place that is free."""
    position_of = {id: position for position, id in enumerate(calls) if id}
    if len(position_of) < len(calls):  # ids that are missing or repeated tell nothing
        return results
    placed: dict[int, Numbered] = {}
    unnamed = []
    for numbered in results:
        position = position_of.pop(numbered[1].tool_call_id or "", None)
        if position is None:
            unnamed.append(numbered)
        else:
            placed[position] = numbered

    arranged = []
    rest = iter(unnamed)
    for position in range(max(placed, default=-1) + 1):
        result = placed.get(position) or next(rest, None)
        if result is None:  # or the later results would each be paired with the call before their own
            fields = {"role": "tool", "tool_call_id": calls[position], "content": _MISSING}
            result = (results[0][0], Message.model_validate(fields))
        arranged.append(result)
    return [*arranged, *rest]
