"""Runs a client and a server over real sockets on one event loop, whose clock jumps whenever both are waiting.

So known delays come out exactly, however busy the machine is, and take no time.
"""

import asyncio
import selectors
from contextlib import asynccontextmanager

from aiohttp import web


class Selector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        if timeout is None or timeout <= 0:
            return super().select(timeout)
        events = super().select(0) or super().select(0.001 if timeout > 0.021 else 0)
        if not events:
            self.now += timeout
        return events


class Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(selector := Selector())
        self.time = lambda: selector.now

    def run_in_executor(self, executor, function, *arguments):
        done = self.create_future()  # the clock would not wait for a thread
        done.set_result(function(*arguments))
        return done


def in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=Loop) as runner:
        return runner.run(coroutine)


@asynccontextmanager
async def serving(application):
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
