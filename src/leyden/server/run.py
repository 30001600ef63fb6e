"""A server's life: with one model, which it stops together with, or with all that are downloaded."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable
from pathlib import Path

from leyden.chat.prompting.prompts import Prompter
from leyden.engine.process.client import EngineProcess
from leyden.engine.types import CPU, EngineOptions
from leyden.errors import EngineError
from leyden.server.app import create_app
from leyden.server.door.access import Access
from leyden.server.door.intake import Intake
from leyden.server.door.listening import HttpServer, url_of
from leyden.server.pool.pool import Pool
from leyden.server.roster import OneModel, Roster
from leyden.server.served_model import ServedModel
from leyden.server.transport import first_of

log = logging.getLogger(__name__)


def serve(
    listener: socket.socket,
    engine: EngineProcess,
    folder: Path,
    name: str,
    options: EngineOptions,
    max_queue: int,
    access: Access,
    chat_template: str | None,
) -> None:
    engine.load_model(folder, options)
    prompter = Prompter(folder, chat_template)  # while the engine loads

    async def serve_when_ready() -> None:
        await engine.ready()
        if options.gpu_share and engine.info.device == CPU:
            log.info("--gpu-memory-utilization has no effect on the CPU")
        served = ServedModel(name, lambda: prompter, engine, engine.info.max_num_seqs + max_queue)
        await _serve(listener, served, engine, access)

    asyncio.run(serve_when_ready())
    if engine.failure:
        raise EngineError(engine.failure)


def _http_server(roster: Roster, access: Access, replies: int, cut_off_engines: Callable[[str], None]) -> HttpServer:
    intake = Intake()

    def cut_off(reason: str) -> None:
        intake.cut_off(reason)
        cut_off_engines(reason)

    server = HttpServer(create_app(roster, access, intake), replies, cut_off)
    gc.freeze()  # or each full collection walks every imported module, in the middle of a request
    return server


async def _serve(listener: socket.socket, served: ServedModel, engine: EngineProcess, access: Access) -> None:
    server = _http_server(OneModel(served, engine), access, served.admission.capacity, engine.cut_off)

    def stop(_: object) -> None:
        server.should_exit = True

    running = asyncio.create_task(engine.run())
    running.add_done_callback(stop)

    info = engine.info
    log.info(
        "Serving %s at %s (%s, a context of %s tokens, a cache of %s MiB)",
        served.name, url_of(listener), info.place, f"{info.max_model_len:,}", f"{info.cache_bytes >> 20:,}",
    )  # fmt: skip
    await server.serve([listener])
    running.cancel()


async def serve_all(listener: socket.socket, pool: Pool, max_queue: int, access: Access) -> None:
    server = _http_server(pool, access, max_queue, pool.residence.cut_off)
    names = [served.name for served in pool.all()]
    log.info("Serving at %s (each model is loaded when a request names it)", url_of(listener))
    log.info("The models are: %s", ", ".join(names) or "none yet; `leyden pull smollm2-360m` downloads a small one")
    try:
        await first_of(server.serve([listener]), pool.keep_tidy())
    finally:
        await pool.residence.close("The server is shutting down.")
