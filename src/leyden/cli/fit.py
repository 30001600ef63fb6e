"""leyden fit"""

import json
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from leyden.cli.lab_options import AsJson
from leyden.cli.options import Model
from leyden.cli.terminal import screen

if TYPE_CHECKING:
    from leyden.runtimes.fit import Fit
    from leyden.runtimes.plans import Choice

Runtime = Annotated[
    Literal["auto", "leyden", "vllm", "sglang", "llama.cpp"], typer.Option(help="auto picks for the hardware.")
]
RecipeName = Annotated[str | None, typer.Option(metavar="NAME", help="One of `leyden recipes`.")]
Gpu = Annotated[str | None, typer.Option(metavar="NAME", help="Such as rtx-4070 or 16GB, in place of this machine.")]
Streams = Annotated[int | None, typer.Option(min=1, help="Requests in a batch.")]
Context = Annotated[int | None, typer.Option("--max-model-len", "--context", min=2, help="Tokens of prompt and reply.")]
Drafter = Annotated[
    Literal["auto", "off", "mtp", "dflash", "dspark"] | None, typer.Option(show_default=False, help="The drafter.")
]
KvType = Annotated[Literal["fp8", "int8"] | None, typer.Option(help="Keys and values in 8 bits.")]
TensorParallel = Annotated[int | None, typer.Option("--tp", min=1, max=1024, help="GPUs that share the model.")]


def _print(choice: "Choice", found: "Fit", changes: list[str]) -> None:
    from leyden.lab.report.table import Row, Table
    from leyden.lab.report.text import print_table
    from leyden.runtimes.fit import gib

    parts = {
        "Weights": found.weights_bytes - found.unused_weights_bytes - found.host_weights_bytes,
        "Keys and values": found.kv_bytes,
        "Recurrent state": found.recurrent_bytes,
        "Drafter, besides those": found.drafter_bytes,
        "Workspace": found.workspace_bytes and found.workspace_bytes + found.grammar_bytes,
        "Total of what is known" if found.unknown else "Total": found.total_bytes,
        **({"Left free": found.reserve_bytes} if found.reserve_bytes else {}),
        "Memory": found.memory_bytes,
        **({"Experts in the host's memory": found.host_weights_bytes} if found.host_weights_bytes else {}),
    }
    context = f"{found.concurrency} x {found.context:,} tokens" if found.context else "any context"
    for reason in choice.reasons:
        print(reason)
    print(f"{choice.model.name} with {choice.recipe.name} on {found.device}, for {context}:")
    rows = [Row([name, "unknown" if size is None else gib(size)]) for name, size in parts.items()]
    print_table(screen(), Table("", ["Part", "Size"], rows, range(1, 2)))
    if found.fits:
        print(f"What can be computed fits. Unknown: {'; '.join(found.unknown)}." if found.unknown else "It fits.")
    else:
        print("It does not fit." + (f" It would with {', or with '.join(changes)}." if changes else ""))
    if found.largest_context:
        print(f"The largest context at this concurrency is {found.largest_context:,} tokens.")
    if found.decode_ceiling_tps:
        print(
            f"Memory bandwidth allows at most {found.decode_ceiling_tps:,.1f} tokens/s for one stream without drafts."
        )


def _measured(choice: "Choice") -> "Choice":
    """With the read bandwidth that this machine's CPU has now."""
    from leyden.backends.cpu.metered import MeteredBackend
    from leyden.backends.machine import default_threads

    bandwidth = MeteredBackend(default_threads()).ceilings()["read"]
    return replace(choice, device=replace(choice.device, bandwidth=bandwidth))


def fit(
    model: Model,
    gpu: Gpu = None,
    runtime: Runtime = "auto",
    recipe: RecipeName = None,
    context: Context = None,
    max_num_seqs: Streams = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="As --max-num-seqs, but with room for the whole context of each.")
    ] = None,
    speculate: Drafter = None,
    kv_cache_dtype: KvType = None,
    tensor_parallel: TensorParallel = None,
    as_json: AsJson = False,
) -> None:
    """Work out the memory of what `up` would start, before any download. Exits with 1 if it does not fit."""
    from leyden.hub.downloaded import full_name
    from leyden.hub.locate import Reference
    from leyden.runtimes.choice import NoRoomError, choose
    from leyden.runtimes.options import HostingOptions

    if concurrency and max_num_seqs:
        raise typer.BadParameter("it contradicts --max-num-seqs.", param_hint="--concurrency")
    model = full_name(model)
    options = HostingOptions(
        model=model,
        runtime=runtime,
        recipe=recipe,
        gpu=gpu,
        context=context,
        concurrency=concurrency or max_num_seqs,
        speculate=speculate,
        kv_cache_dtype=kv_cache_dtype,
        tensor_parallel=tensor_parallel,
        dry=True,
        all_streams_full=bool(concurrency),
    )
    changes: list[str] = []
    try:
        choice = choose(options)
    except NoRoomError as error:
        choice, changes = error.choice, error.advice
    if not choice.sizes.weights:  # a dry run goes on without the hub, where this must say why it cannot
        _ = Reference.of(model).described
    found = (_measured(choice) if choice.recipe.on_cpu else choice).fit
    if as_json:
        started = {"recipe": choice.recipe.name, "weights": choice.model.name, "cpu_blocks": choice.demand.cpu_blocks}
        print(json.dumps({"model": model} | started | asdict(found) | {"advice": changes}, indent=2))
    else:
        _print(choice, found, changes)
    raise typer.Exit(0 if found.fits else 1)
