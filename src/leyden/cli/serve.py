"""leyden serve"""

import logging
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from leyden.cli import vllm_flags
from leyden.cli.options import (
    BlockDrafter,
    Device,
    Force,
    MaxModelLen,
    ModelOrAll,
    Speculate,
    Threads,
    size_option,
    speculation,
)
from leyden.keys import UNNAMED, checked_key, read_or_create_keys

if TYPE_CHECKING:
    from leyden.engine.types import EngineOptions

log = logging.getLogger(__name__)
_VLLM = "As in vLLM"
_ALL = "Without MODEL"
_IDLE_SECONDS = 1800


def _keys(file: Path | None, given: str | None) -> dict[str, str]:
    """A server that takes vLLM's place must not be open where vLLM would have been guarded."""
    if file and given is not None:
        raise typer.BadParameter("it contradicts --api-key-file.", param_hint="--api-key")
    if file:
        return read_or_create_keys(file)
    if given is not None:
        return {UNNAMED: checked_key(given, "--api-key")}
    if key := os.environ.get("VLLM_API_KEY"):
        log.info("Requests need the key in VLLM_API_KEY")
        return {UNNAMED: checked_key(key, "VLLM_API_KEY")}
    return {}


def _serve_all(
    host: str, port: int, keys: dict[str, str], origins: list[str], options: "EngineOptions", max_queue: int,
    memory: int | None, idle_seconds: int,
) -> None:  # fmt: skip
    import asyncio

    from leyden.runtimes.catalog import Catalog
    from leyden.runtimes.sizing import demand_for
    from leyden.server import run
    from leyden.server.door.access import Access
    from leyden.server.door.listening import listen
    from leyden.server.pool.pool import Pool

    access = Access.of(host, keys, origins)
    demand = demand_for(options.max_model_len, options.speculate, None, options.narrow_kv)
    catalog = Catalog(memory, options.device, demand, options.max_num_seqs, options.cache_bytes)
    with listen(host, port, access) as listener:
        asyncio.run(run.serve_all(listener, Pool(catalog, options, max_queue, idle_seconds), max_queue, access))


def serve(
    context: typer.Context,
    model: ModelOrAll = None,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The keys; made if missing.")] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A web page that may call; * matches.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="Its name in the API.", show_default="MODEL")] = None,
    max_model_len: MaxModelLen = None,
    rope_scaling: Annotated[
        str | None, typer.Option(metavar="JSON", help="YaRN for a longer context, as the model's card gives it.")
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
    speculate: Speculate = "auto",
    drafter: BlockDrafter = None,
    kv_cache_dtype: Annotated[str, typer.Option(metavar="auto|float16|int8", help="auto is float16.")] = "auto",
    max_num_seqs: Annotated[
        int | None, typer.Option(min=1, help="Requests in a batch.", show_default="16, or on a GPU up to 256")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait. More get a 429.")] = 256,
    prefix_cache: Annotated[bool, typer.Option(help="Keep the state of conversations, and look ahead.")] = True,
    cache_size: Annotated[int | None, size_option("Memory for that state.", "half of what is left")] = None,
    cache_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep it here too, across restarts.")] = None,
    cache_dir_size: Annotated[int | None, size_option("The most that DIR may hold.", "16GiB")] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE", help="In place of the model's: a file, a template, or a name.")
    ] = None,
    force: Force = False,
    memory: Annotated[int | None, size_option("What the loaded models may take together.", "all", _ALL)] = None,
    unload_after: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Of idleness; 0 is never.",
            show_default=str(_IDLE_SECONDS),
            rich_help_panel=_ALL,
        ),
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens of prompts in a step.", rich_help_panel=_VLLM)
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None, typer.Option(min=0.01, max=1, help="The share of a GPU's memory to use.", rich_help_panel=_VLLM)
    ] = None,
    speculative_config: Annotated[
        str | None, typer.Option(metavar="JSON", help="For --speculate and --drafter.", rich_help_panel=_VLLM)
    ] = None,
    hf_overrides: Annotated[
        str | None, typer.Option(metavar="JSON", help="Another spelling of --rope-scaling.", rich_help_panel=_VLLM)
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Other users can see it; a file is safer.", rich_help_panel=_VLLM)
    ] = None,
) -> None:
    """Serve a model, or all that are downloaded, with a page to chat and OpenAI's and Anthropic's APIs.

    It takes the command lines of `vllm serve` too.
    """
    from leyden.engine.process.client import EngineProcess
    from leyden.engine.process.logs import log_to_stderr
    from leyden.engine.types import EngineOptions

    if cache_size and not prefix_cache:
        raise typer.BadParameter("it contradicts --no-prefix-cache.", param_hint="--cache-size")
    if cache_dir and (cache_size == 0 or not prefix_cache):
        raise typer.BadParameter("it needs the prefix cache.", param_hint="--cache-dir")
    if cache_dir_size is not None and not cache_dir:
        raise typer.BadParameter("it needs --cache-dir.", param_hint="--cache-dir-size")
    if speculative_config and (speculate != "auto" or drafter):
        raise typer.BadParameter(
            f"it contradicts --{'drafter' if drafter else 'speculate'}.", param_hint="--speculative-config"
        )
    if hf_overrides and rope_scaling:
        raise typer.BadParameter("it contradicts --rope-scaling.", param_hint="--hf-overrides")
    for_one_model = {
        "--served-model-name": served_model_name,
        "--rope-scaling": rope_scaling or hf_overrides,
        "--drafter": drafter,
        "--speculative-config": speculative_config,
        "--chat-template": chat_template,
        "--force": force or None,
        "--gpu-memory-utilization": gpu_memory_utilization,
    }
    for_all_models = {"--memory": memory, "--unload-after": unload_after}
    for flag, value in (for_one_model if model is None else for_all_models).items():
        if value is not None:
            raise typer.BadParameter(f"it needs {'a' if model is None else 'no'} MODEL.", param_hint=flag)
    log_to_stderr()
    vllm_flags.log_passed_over(context)
    kv_cache_dtype = vllm_flags.kv_cache_dtype_of(kv_cache_dtype)
    if speculative_config:
        speculate, drafter = vllm_flags.speculation_of(speculative_config)
    options = EngineOptions(
        device=device,
        threads=threads,
        max_model_len=max_model_len,
        rope_scaling=vllm_flags.rope_scaling_of(rope_scaling, hf_overrides),
        kv_cache_dtype=kv_cache_dtype,
        max_num_seqs=max_num_seqs,
        most_step_tokens=max_num_batched_tokens,
        gpu_share=gpu_memory_utilization,
        speculate=speculation(speculate),
        cache_bytes=cache_size if prefix_cache else 0,
        cache_dir=cache_dir and cache_dir.expanduser(),
        cache_dir_bytes=EngineOptions.cache_dir_bytes if cache_dir_size is None else cache_dir_size,
    )
    keys = _keys(api_key_file, api_key)
    if model is None:
        idle_seconds = _IDLE_SECONDS if unload_after is None else unload_after
        _serve_all(host, port, keys, allow_origin or [], options, max_queue, memory, idle_seconds)
        return
    with closing(EngineProcess()) as engine:
        # Only now, so that the two processes import their code side by side.
        from leyden.engine.loading import find_drafter, find_model
        from leyden.hub.downloaded import full_name
        from leyden.runtimes.sizing import demand_for, require_room
        from leyden.server import run
        from leyden.server.door.access import Access
        from leyden.server.door.listening import listen

        model = full_name(model)
        access = Access.of(host, keys, allow_origin or ())
        with listen(host, port, access) as listener:
            if not force:
                demand = demand_for(max_model_len, options.speculate, drafter, options.narrow_kv)
                flags = ("--max-model-len", "--speculate", "--kv-cache-dtype")
                require_room(model, device, demand, flags, options.rope_scaling)
            if drafter is not None and options.drafts != 0:
                options = replace(options, drafter=find_drafter(drafter, model))
            name = served_model_name or model
            run.serve(listener, engine, find_model(model), name, options, max_queue, access, chat_template)
