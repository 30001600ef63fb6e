"""leyden profile"""

from __future__ import annotations

import json
import os
import random
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from leyden.cli.options import Model, Threads

if TYPE_CHECKING:
    from leyden.backends.cpu.metered import MeteredBackend
    from leyden.engine.engine import Engine


def _phase(engine: Engine, ops: MeteredBackend, ceilings: dict[str, float], tokens: int) -> dict[str, Any]:
    """Runs until that many tokens are computed. An op's limit is the slower of its bytes and its arithmetic."""
    from leyden.backends.cpu.metered import Work
    from leyden.engine.types import Failure

    works, seconds, end = defaultdict[str, Work](Work), 0.0, engine.load().computed_tokens + tokens
    while engine.busy and engine.load().computed_tokens < end:
        ops.start_account()
        began = time.perf_counter()
        outputs = engine.step()
        seconds += time.perf_counter() - began
        ops.account(works)
        if failure := next((output for output in outputs if isinstance(output, Failure)), None):
            raise failure.error()
    rows: list[dict[str, Any]] = []
    for name, work in works.items():
        kind = work.arithmetic
        least, limit = max((work.bytes / ceilings["read"], "read"), (work.macs / ceilings[kind], kind))
        bound = {"limit": limit, "share_of_ceiling": least / work.seconds} if least else {}
        rows.append({"op": name, "ms_per_token": 1000 * work.seconds / tokens} | bound)
    rest = seconds - sum(work.seconds for work in works.values())
    rows.append({"op": "Python and sampling", "ms_per_token": 1000 * rest / tokens})
    return {"tokens_per_second": tokens / seconds, "ops": sorted(rows, key=lambda row: -row["ms_per_token"])}


def _print(report: dict[str, Any]) -> None:
    ceilings = [
        f"{name} {rate / 1e9:.1f} {'GB' if name == 'read' else 'GMAC'}/s" for name, rate in report["ceilings"].items()
    ]
    print(f"{report['kernels']} kernels, {report['threads']} threads. Ceilings: {', '.join(ceilings)}")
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
    threads: Threads = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time each op in prefill and decode, against what this machine's memory and arithmetic allow."""
    from leyden.backends.cpu.metered import MeteredBackend
    from leyden.engine.engine import Engine
    from leyden.engine.loading import find_model, thread_count
    from leyden.engine.types import EngineOptions, Request, Sampling
    from leyden.errors import LeydenError

    options = EngineOptions(threads=threads, cache_bytes=0, speculate="off", max_num_seqs=streams)
    folder, rng = find_model(model), random.Random(0)
    ops = MeteredBackend(thread_count(threads), os.environ.get("LEYDEN_KERNELS"))
    ceilings, engine = ops.ceilings(), Engine(folder, options, ops)
    if prompt_tokens + steps + 1 >= engine.info.max_model_len:
        raise LeydenError(f"The prompt and the steps do not fit the context of {engine.info.max_model_len:,} tokens.")

    def submit(id: int, length: int, most: int | None = None) -> int:
        prompt = rng.choices(range(engine.info.vocab_size), k=length)
        engine.submit(Request(id, prompt, Sampling(seed=id, max_tokens=most, ignore_eos=True)))
        return length

    while engine.warm():
        pass
    _phase(engine, ops, ceilings, submit(-1, min(prompt_tokens, 64), 1))  # the first step is slower
    report: dict[str, Any] = {"version": 1, "kernels": ops.name, "threads": engine.info.threads, "ceilings": ceilings}
    report["prefill"] = _phase(engine, ops, ceilings, submit(0, prompt_tokens))
    for id in range(1, streams):
        submit(id, 1)
    report["decode"] = _phase(engine, ops, ceilings, steps * streams)
    if as_json:
        print(json.dumps(report))
    else:
        _print(report)
