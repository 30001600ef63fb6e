"""The server's life: bind, load, serve, and stop together with the engine."""

import asyncio
import gc
import logging
import os
import signal
import socket
from contextlib import closing
from pathlib import Path

import uvicorn

from leyden.chat.prompting.prompts import Prompter
from leyden.engine.process.client import EngineProcess
from leyden.engine.types import EngineOptions
from leyden.errors import EngineError, LeydenError
from leyden.server.access import Access
from leyden.server.app import create_app
from leyden.server.served_model import ServedModel

DRAIN_SECONDS = 60
log = logging.getLogger(__name__)


def listen(host: str, port: int, access: Access) -> socket.socket:
    if not (access.loopback or access.key):
        raise LeydenError(f"--host {host} is not a loopback address, so it needs --api-key-file.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except UnicodeError:
        raise LeydenError(f"--host {host!r} is not an address.") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such address"
        raise LeydenError(f"Cannot listen on {host} port {port}: {reason}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def serve(
    listener: socket.socket, folder: Path, name: str, options: EngineOptions, max_queue: int, access: Access
) -> None:
    with closing(EngineProcess(folder, options)) as engine:
        prompter = Prompter(folder)  # while the engine loads

        async def serve_when_ready() -> None:
            await engine.ready()
            served = ServedModel(name, prompter, engine, engine.info.max_num_seqs + max_queue, access.key)
            await _serve(listener, served, access)

        asyncio.run(serve_when_ready())
    if engine.failure:
        raise EngineError(engine.failure)


async def _serve(listener: socket.socket, served: ServedModel, access: Access) -> None:
    app = create_app(served, access)
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=DRAIN_SECONDS
    )
    server = uvicorn.Server(config)

    def stop(*_: object) -> None:
        server.should_exit = True

    # uvicorn passes the signal on to these once it has drained; the defaults would skip the engine's exit.
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    engine = asyncio.create_task(served.engine.run())
    engine.add_done_callback(stop)

    info = served.engine.info
    host, port, *_ = listener.getsockname()
    log.info(
        "Serving %s at http://%s:%d (%s, a context of %s tokens, a cache of %s MiB)",
        served.name, f"[{host}]" if ":" in host else host, port, info.place,
        f"{info.max_model_len:,}", f"{info.cache_bytes >> 20:,}",
    )  # fmt: skip
    gc.freeze()  # or each full collection walks every imported module, in the middle of a request
    await server.serve([listener])
    engine.cancel()
