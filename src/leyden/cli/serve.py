"""leyden serve"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from leyden.cli.options import Device, Force, MaxModelLen, Model, Speculate, Threads, size_option, speculation
from leyden.keys import read_or_create_key


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The key; made if missing.")] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(metavar="URL", help="A web page that may call.")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="Its name in the API.", show_default="MODEL")] = None,
    max_model_len: MaxModelLen = None,
    device: Device = "auto",
    threads: Threads = None,
    speculate: Speculate = "auto",
    kv_cache_dtype: Annotated[Literal["auto", "float16", "int8"], typer.Option(help="auto is float16.")] = "auto",
    max_num_seqs: Annotated[
        int | None, typer.Option(min=1, help="Requests in a batch.", show_default="16, or on a GPU up to 256")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait. More get a 429.")] = 256,
    prefix_cache: Annotated[bool, typer.Option(help="Keep the state of conversations, and look ahead.")] = True,
    cache_size: Annotated[int | None, size_option("Memory for that state.", "half of what is left")] = None,
    cache_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep it here too, across restarts.")] = None,
    cache_dir_size: Annotated[int | None, size_option("The most that DIR may hold.", "16GiB")] = None,
    force: Force = False,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    from leyden.engine.loading import find_model
    from leyden.engine.process.logs import log_to_stderr
    from leyden.engine.types import EngineOptions
    from leyden.runtimes.sizing import require_room
    from leyden.server import run
    from leyden.server.access import Access

    if cache_size and not prefix_cache:
        raise typer.BadParameter("it contradicts --no-prefix-cache.", param_hint="--cache-size")
    if cache_dir and (cache_size == 0 or not prefix_cache):
        raise typer.BadParameter("it needs the prefix cache.", param_hint="--cache-dir")
    if cache_dir_size is not None and not cache_dir:
        raise typer.BadParameter("it needs --cache-dir.", param_hint="--cache-dir-size")
    log_to_stderr()
    options = EngineOptions(
        device=device,
        threads=threads,
        max_model_len=max_model_len,
        kv_cache_dtype=kv_cache_dtype,
        max_num_seqs=max_num_seqs,
        speculate=speculation(speculate),
        cache_bytes=cache_size if prefix_cache else 0,
        cache_dir=cache_dir and cache_dir.expanduser(),
        cache_dir_bytes=EngineOptions.cache_dir_bytes if cache_dir_size is None else cache_dir_size,
    )
    access = Access.of(host, read_or_create_key(api_key_file) if api_key_file else None, allow_origin or ())
    with run.listen(host, port, access) as listener:
        if not force:
            require_room(model, device, max_model_len, speculate, kv_cache_dtype == "int8")
        run.serve(listener, find_model(model), served_model_name or model, options, max_queue, access)
