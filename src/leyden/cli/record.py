"""leyden record"""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from leyden.cli.lab_options import Url
from leyden.cli.terminal import run
from leyden.errors import LeydenError

_TRACE = Path("trace.jsonl")


def record(
    url: Url,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The new trace.")] = _TRACE,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback; 0 takes a free one.")] = 8001,
) -> None:
    """Pass an agent's requests on to a server, and save them as a trace for `bench` and `compare`."""
    import asyncio
    from contextlib import suppress

    from aiohttp import web

    from leyden.client.target import base_url
    from leyden.lab.workloads.recorder import Recorder, application

    upstream = base_url(url)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise LeydenError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}.") from None
    own = f"http://127.0.0.1:{listener.getsockname()[1]}"
    if upstream.replace("localhost", "127.0.0.1") == own:
        raise LeydenError(f"{own} would be the proxy itself; give the server's address, or another --port.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)  # it will hold conversations
        trace = os.fdopen(descriptor, "w")
    except OSError as error:
        raise LeydenError(f"The trace {output} cannot be created: {error.strerror}.") from None
    recorder = Recorder(upstream, trace, lambda lines: print(f"Saved request {lines}.", file=sys.stderr))

    async def serve() -> None:
        runner = web.AppRunner(application(recorder), access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        print(f"Point the agent at {own} instead of {upstream}. Ctrl-C ends the recording.", file=sys.stderr)
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await runner.cleanup()

    with trace:
        run(serve())
    if not recorder.lines:
        output.unlink()
    print(f"{output} holds {recorder.lines} requests." if recorder.lines else "Nothing was recorded.", file=sys.stderr)
