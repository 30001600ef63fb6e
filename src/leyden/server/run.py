"""Loads the engine, serves it, and stops together with it."""

import asyncio
import gc
import logging
import socket
from pathlib import Path

from leyden.chat.prompting.prompts import Prompter
from leyden.engine.process.client import EngineProcess
from leyden.engine.types import CPU, EngineOptions
from leyden.errors import EngineError
from leyden.server.app import create_app
from leyden.server.door.access import Access
from leyden.server.door.intake import Intake
from leyden.server.door.listening import HttpServer, url_of
from leyden.server.served_model import ServedModel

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
        await _serve(listener, ServedModel(name, prompter, engine, engine.info.max_num_seqs + max_queue), access)

    asyncio.run(serve_when_ready())
    if engine.failure:
        raise EngineError(engine.failure)


async def _serve(listener: socket.socket, served: ServedModel, access: Access) -> None:
    intake = Intake()

    def cut_off(reason: str) -> None:
        intake.cut_off(reason)
        served.engine.cut_off(reason)

    server = HttpServer(create_app(served, access, intake), served.admission.capacity, cut_off)

    def stop(_: object) -> None:
        server.should_exit = True

    engine = asyncio.create_task(served.engine.run())
    engine.add_done_callback(stop)

    info = served.engine.info
    log.info(
        "Serving %s at %s (%s, a context of %s tokens, a cache of %s MiB)",
        served.name, url_of(listener), info.place, f"{info.max_model_len:,}", f"{info.cache_bytes >> 20:,}",
    )  # fmt: skip
    gc.freeze()  # or each full collection walks every imported module, in the middle of a request
    await server.serve([listener])
    engine.cancel()
