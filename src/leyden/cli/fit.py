"""leyden fit"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from leyden.cli.lab_options import AsJson
from leyden.cli.options import Model
from leyden.cli.terminal import screen

if TYPE_CHECKING:
    from leyden.runtimes.fit import Fit

Runtime = Literal["auto", "leyden", "vllm", "sglang", "llama.cpp"]
Gpu = Annotated[str | None, typer.Option(metavar="NAME", help="Such as h100, in place of this machine.")]
Context = Annotated[int | None, typer.Option("--max-model-len", "--context", min=2, help="Tokens of prompt and reply.")]
Drafter = Annotated[
    Literal["auto", "off", "mtp", "dflash", "dspark"] | None, typer.Option(show_default=False, help="The drafter.")
]
KvType = Annotated[Literal["fp8", "int8"] | None, typer.Option(help="Keys and values in 8 bits.")]
TensorParallel = Annotated[int | None, typer.Option("--tp", min=1, max=1024, help="GPUs that share the model.")]


def _print(model: str, found: "Fit", changes: list[str]) -> None:
    from leyden.lab.report.tables import Row, Table
    from leyden.lab.report.text import print_table
    from leyden.runtimes.fit import gib

    parts = {
        "Weights": found.weights_bytes - found.unused_weights_bytes,
        "Keys and values": found.kv_bytes,
        "Recurrent state": found.recurrent_bytes,
        "Drafter, besides those": found.drafter_bytes,
        "Workspace": found.workspace_bytes and found.workspace_bytes + found.grammar_bytes,
        "Total of what is known" if found.unknown else "Total": found.total_bytes,
        "Memory": found.memory_bytes,
    }
    context = f"{found.concurrency} x {found.context:,} tokens" if found.context else "any context"
    print(f"{model} with {found.runtime} on {found.device}, for {context}:")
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


def fit(
    model: Model,
    gpu: Gpu = None,
    runtime: Annotated[
        Runtime, typer.Option(help="auto is leyden on a CPU, and on a GPU vllm, or llama.cpp for a GGUF.")
    ] = "auto",
    context: Context = None,
    concurrency: Annotated[int, typer.Option("--concurrency", "--max-num-seqs", min=1, help="Sequences at once.")] = 1,
    speculate: Drafter = None,
    kv_cache_dtype: KvType = None,
    tensor_parallel: TensorParallel = None,
    as_json: AsJson = False,
) -> None:
    """Work out a model's memory before downloading it. Exits with 1 if it does not fit."""
    from leyden.hub.locate import Reference
    from leyden.runtimes import devices, sizing
    from leyden.runtimes import fit as sums

    reference = Reference.of(model)
    named_gpu = devices.named(gpu) if gpu else None
    config, sizes = reference.described
    chosen_runtime, chosen_gpu = sizing.runtime_and_gpu(reference, runtime, named_gpu, speculate)
    if tensor_parallel and not chosen_gpu:
        raise typer.BadParameter("it needs a GPU.", param_hint="--tp")
    if (tensor_parallel or 1) > 1 and chosen_runtime == "leyden":
        raise typer.BadParameter("Leyden's engine uses one GPU.", param_hint="--tp")
    device = chosen_gpu or sizing.measured_cpu()
    demand = sums.Demand(
        runtime=chosen_runtime,
        context=context,
        concurrency=concurrency,
        narrow_kv=bool(kv_cache_dtype),
        mtp=speculate == "mtp" or (chosen_runtime == "leyden" and speculate != "off"),
        draft_bytes=sizing.drafter_bytes(model, reference, speculate),
        devices=tensor_parallel or 1,
    )
    found = sums.fit(config, sizes, device, demand)
    changes = [] if found.fits else sums.advice(config, sizes, device, demand)
    if as_json:
        print(json.dumps({"model": model} | asdict(found) | {"advice": changes}, indent=2))
    else:
        _print(model, found, changes)
    raise typer.Exit(0 if found.fits else 1)
