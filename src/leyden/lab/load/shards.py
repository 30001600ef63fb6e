"""Shares a cell's sessions among processes, when one cannot keep up. They all read the system's monotonic clock.

A shard gets its sessions, says that it is ready, and gets the time to start. It then sends each `Exchange` as it ends,
and lastly its `Traffic`.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from leyden.child_process import AsyncChannel, ChannelClosedError, ChildProcess, channel_to_parent
from leyden.client.http import Client
from leyden.client.target import Target
from leyden.errors import LeydenError
from leyden.lab.load.driver import Duration, Session, Traffic, drive

_LEAD_SECONDS = 0.05


def _share(
    sessions: Sequence[Session], concurrency: int | None, shard: int, shards: int
) -> tuple[Sequence[Session], int | None]:
    """One shard's sessions and concurrency. Sessions are dealt to the lanes of a closed loop, and lanes to shards."""
    if concurrency is None:
        return sessions[shard::shards], None
    lanes = range(shard, concurrency, shards)
    return [session for place, session in enumerate(sessions) if place % concurrency in lanes], len(lanes)


async def drive_in_shards(
    target: Target,
    sessions: Sequence[Session],
    concurrency: int | None,
    shards: int,
    begin: Callable[[float], float],
    traffic: Traffic,
    advance: Callable[[], object],
    duration: Duration = Duration(),  # noqa: B008  (frozen)
) -> None:
    """`begin` is told how long from now they will start, and gives that time."""

    async def collect(channel: AsyncChannel) -> None:
        while not isinstance(received := await channel.receive(), Traffic):
            traffic.exchanges.append(received)
            advance()
        traffic.lags += received.lags
        traffic.busy = max(traffic.busy, received.busy)

    with ExitStack() as stack:
        channels = []
        for shard in range(shards):
            child = stack.enter_context(closing(ChildProcess(__name__, own_group=True)))
            channel = stack.enter_context(closing(await child.open_async_channel()))
            channel.send((target, duration, *_share(sessions, concurrency, shard, shards)))
            channels.append(channel)
        try:
            await asyncio.gather(*(channel.receive() for channel in channels))
            start = begin(_LEAD_SECONDS)
            for channel in channels:
                channel.send(start)
            await asyncio.gather(*map(collect, channels))
        except ChannelClosedError:
            raise LeydenError("One of the client's processes ended early.") from None


async def _serve() -> None:
    parent = channel_to_parent()
    target, duration, sessions, concurrency = parent.receive()
    traffic = Traffic()

    def send_exchange() -> None:
        parent.send(traffic.exchanges.pop())

    async with Client(target) as client:
        parent.send("ready")
        start = parent.receive()
        await drive(client, sessions, concurrency, start, traffic, send_exchange, duration)
        parent.send(traffic)


if __name__ == "__main__":
    try:
        asyncio.run(_serve())
    except* ChannelClosedError:
        pass  # the lab has ended
