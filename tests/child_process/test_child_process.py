import asyncio
import os
import signal
from contextlib import closing
from multiprocessing import Pipe
from pathlib import Path

import psutil
import pytest

from leyden.child_process import Channel, ChannelClosedError, ChildProcess

ECHO = "tests.child_process.echo"
MESSAGES = [None, {"tokens": [1, 2]}, bytes(16_384), os.urandom(8 << 20), "last", os.urandom(8 << 20)]


@pytest.fixture
def child(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    with closing(ChildProcess(ECHO)) as child:
        yield child


@pytest.fixture
def process(child):
    child.channel.send("started?")
    child.channel.receive()
    (process,) = (p for p in psutil.Process().children() if p.status() != "zombie" and ECHO in p.cmdline())
    return process


def test_messages_of_any_size_arrive_whole(child):
    for message in MESSAGES:
        assert not child.channel.poll()
        child.channel.send(message)
        assert child.channel.poll(timeout=None)
        assert child.channel.receive() == message


def test_an_event_loop_neither_waits_for_the_child_nor_deadlocks_with_it(child, process):
    async def main():
        with closing(await child.open_async_channel()) as channel:
            process.suspend()
            for message in MESSAGES:
                channel.send(message)
            process.resume()
            return [await channel.receive() for _ in MESSAGES]

    assert asyncio.run(main()) == MESSAGES


def test_a_child_that_dies_in_the_middle_of_a_message(child, process):
    child.channel.send(bytes(8 << 20))
    child.channel.poll(timeout=None)
    process.kill()

    async def main():
        with closing(await child.open_async_channel()) as channel:
            await channel.receive()

    with pytest.raises(ChannelClosedError):
        asyncio.run(main())
    assert child.wait() == -signal.SIGKILL


@pytest.mark.parametrize("sent", [b"", b"\0\0", b"\0\0\0\x09half"])
def test_the_end_of_the_channel_is_one_error_wherever_it_falls(sent):
    ours, theirs = Pipe()
    with theirs:
        os.write(theirs.fileno(), sent)
    with ours:
        with pytest.raises(ChannelClosedError):
            Channel(ours).receive()
        with pytest.raises(ChannelClosedError):
            Channel(ours).send("anyone?")


def test_closing_lets_the_child_end_by_itself(child):
    async def main():
        with closing(await child.open_async_channel()):
            child.close(grace_seconds=60)

    asyncio.run(main())
    assert child.wait() == 7


def test_closing_kills_a_child_that_does_not_end(child, process):
    process.suspend()
    child.close(grace_seconds=0.01)
    assert child.wait() == -signal.SIGKILL
