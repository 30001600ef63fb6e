"""leyden profile"""

import json
from typing import Annotated, Any

import typer

from leyden.cli.options import Device, Model, Threads


def _print(report: dict[str, Any], place: str) -> None:
    ceilings = [
        f"{name} {rate / 1e9:.1f} {'GB' if name == 'read' else 'GMAC'}/s" for name, rate in report["ceilings"].items()
    ]
    print(f"{place}. Ceilings: {', '.join(ceilings)}")
    for name in ("prefill", "decode"):
        rate = report[name]["tokens_per_second"]
        print(f"\n{f'{name}: {rate:.1f} tokens/s':32} {'ms/token':>9} {'of time':>8} {'of ceiling':>11}")
        for row in report[name]["ops"]:
            bound = f" {row['share_of_ceiling']:11.0%}  {row['limit']}" if "limit" in row else ""
            print(f"  {row['op']:30} {row['ms_per_token']:9.3f} {row['ms_per_token'] * rate / 1000:8.1%}{bound}")


def profile(
    model: Model,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="In the prompt that is timed.")] = 512,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps that are timed.")] = 32,
    streams: Annotated[int, typer.Option(min=1, max=256, help="Replies that are decoded together.")] = 1,
    device: Device = "auto",
    threads: Threads = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time each op in prefill and decode, against what this machine's memory and arithmetic allow."""
    from leyden.engine.loading import find_model
    from leyden.engine.profiling import Profiler
    from leyden.engine.types import EngineOptions
    from leyden.hub.downloaded import full_name

    options = EngineOptions(device=device, threads=threads, cache_bytes=0, speculate="off", max_num_seqs=streams)
    profiler = Profiler(find_model(full_name(model)), options)
    report = profiler.report(prompt_tokens, steps, streams)
    if as_json:
        print(json.dumps(report))
    else:
        _print(report, profiler.place)
