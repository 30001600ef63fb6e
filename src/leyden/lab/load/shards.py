"""Shares a cell's sessions among processes, when one cannot keep up. They all read the system's monotonic clock."""

import asyncio
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from leyden.client.http import Client
from leyden.client.target import Target
from leyden.errors import LeydenError
from leyden.lab.load.driver import Session, Traffic, drive

_LEAD_SECONDS = 0.05


def _framed(value: object) -> bytes:
    data = pickle.dumps(value)
    return len(data).to_bytes(8) + data


async def _receive(process: asyncio.subprocess.Process) -> Any:
    assert process.stdout
    try:
        return pickle.loads(await process.stdout.readexactly(int.from_bytes(await process.stdout.readexactly(8))))
    except asyncio.IncompleteReadError:
        raise LeydenError("One of the client's processes ended early.") from None


async def drive_in_shards(
    target: Target,
    sessions: Sequence[Session],
    concurrency: int | None,
    shards: int,
    begin: Callable[[float], float],
    traffic: Traffic,
    advance: Callable[[], object],
) -> None:
    """`begin` is told how long from now they will start, and gives that time."""
    processes: list[asyncio.subprocess.Process] = []

    def send(process: asyncio.subprocess.Process, value: object) -> None:
        assert process.stdin
        process.stdin.write(_framed(value))

    async def gather(process: asyncio.subprocess.Process) -> None:
        while not isinstance(received := await _receive(process), Traffic):
            traffic.exchanges.append(received)
            advance()
        traffic.lags += received.lags
        traffic.busy = max(traffic.busy, received.busy)

    try:
        for n in range(shards):
            pipe = asyncio.subprocess.PIPE
            command = (sys.executable, "-P", "-m", __name__)
            processes.append(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, process_group=0))
            lanes = concurrency and len(range(n, concurrency, shards))
            own = [s for place, s in enumerate(sessions) if place % (concurrency or shards) % shards == n]
            send(processes[-1], (target, own, lanes))
        await asyncio.gather(*map(_receive, processes))
        start = begin(_LEAD_SECONDS)
        for process in processes:
            send(process, start)
        await asyncio.gather(*map(gather, processes))
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


async def _serve() -> None:
    def receive() -> Any:
        return pickle.loads(sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(8))))

    def send(value: object) -> None:
        sys.stdout.buffer.write(_framed(value))
        sys.stdout.buffer.flush()

    target, sessions, concurrency = receive()
    async with Client(target) as client:
        send("ready")
        traffic = Traffic()
        await drive(client, sessions, concurrency, receive(), traffic, lambda: send(traffic.exchanges.pop()))
        send(traffic)


if __name__ == "__main__":
    asyncio.run(_serve())
