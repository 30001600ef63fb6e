"""leyden serve"""

import logging
from typing import Annotated

import typer

from leyden.cli.options import MaxModelLen, Model, Threads


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="A loopback address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[str | None, typer.Option(help="Its name in the API.", show_default="MODEL")] = None,
    max_model_len: MaxModelLen = None,
    threads: Threads = None,
) -> None:
    """Serve a model through an OpenAI-compatible API."""
    from leyden.engine.runner import find_model
    from leyden.engine.types import EngineOptions
    from leyden.server import run

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("leyden").setLevel(logging.INFO)
    options = EngineOptions(threads=threads, max_model_len=max_model_len)
    with run.listen(host, port) as listener:
        run.serve(listener, find_model(model), served_model_name or model, options)
