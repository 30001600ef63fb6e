"""The lab's own client: whether it keeps up, and whether it agrees with AIPerf."""

import asyncio
import json
import random
import sys
from pathlib import Path
from statistics import median

from benchmarks.agent import prose
from benchmarks.arms import NO_CACHE_OR_DRAFTS, leyden, measure, new_store, write_trace
from benchmarks.materials import SMOLLM, Materials
from benchmarks.tables import spread, target
from leyden.cli.terminal import run
from leyden.client.http import Client
from leyden.client.runtime import counters
from leyden.engine.loading import find_model
from leyden.lab.analysis.metrics import MOST_LAG_MS, summary
from leyden.lab.arms import Arm
from leyden.lab.runs import run_arm
from leyden.lab.workloads import Sweep, Trace
from leyden.runtimes.process import running

STREAMS, LEAST_RATE, REQUESTS, MOST_GAP = 256, 5000, 60, 0.03
_REPLY, _LONG_REPLY = 32, 160  # tokens
_AIPERFS = {
    "ttft_ms": "time_to_first_token",
    "itl_ms": "inter_token_latency",
    "latency_ms": "request_latency",
    "tps_per_user": "output_token_throughput_per_user",
    "prompt_tokens": "input_sequence_length",
    "output_tokens": "output_sequence_length",
}


def load(materials: Materials, threads: int) -> bool:
    """One process of the client, against the tests' server, which only sleeps between its tokens."""
    settings = json.dumps({"decode": 0.045, "cache": 0, "context": 16384})
    command = [sys.executable, "-m", "tests.lab.mock", "{port}", settings]
    arm = Arm(name="mock", command=command, folder=Path(__file__).resolve().parents[1])
    sweep = Sweep(concurrency=STREAMS, waves=2, prompt_tokens=1024, output_tokens=512)
    study = measure(materials, "The client under load", [arm], [sweep], 3)
    runs = [summary(cell) for name in study.evidence.cells for cell in study.cells(arm.name, name)]
    rates, lags = ([figures[name] for figures in runs] for name in ("output_tps", "client_lag_p99_ms"))
    print(f"\n{STREAMS} streams, {spread(rates, 0)} tokens/s in all; the loop's lag at p99 is {spread(lags)} ms.")
    holds = median(rates) >= LEAST_RATE and median(lags) < MOST_LAG_MS
    return target(f"{LEAST_RATE:,} tokens/s, with under {MOST_LAG_MS} ms of lag", holds)


async def _targets(client: Client, prompt: str) -> dict[str, int]:
    """A latency that two short requests in a row stay within, and a short and a long one do not."""
    seconds = []
    for tokens in (_REPLY, _LONG_REPLY):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "ignore_eos": True}
        reply = await client.generate(body)
        seconds.append(reply.ended - reply.sent)
    short, long = seconds
    return {"request_latency": round(1000 * (3 * short + long) / 2), "inter_token_latency": 1000}


async def _side_by_side(materials: Materials) -> tuple[dict, dict]:
    """The server takes one request at a time, so the two clients alternate, and a noisy machine treats them alike."""
    rng, folder, store, program = random.Random(0), find_model(SMOLLM), new_store(materials), materials.aiperf()
    lengths = [_LONG_REPLY if n % 4 == 2 else _REPLY for n in range(REQUESTS)]
    lines = [{"text_input": prose(rng, 100), "output_length": n, "extra": {"ignore_eos": True}} for n in lengths]
    trace = write_trace(materials.folder / "shared.jsonl", lines)
    contender = leyden(folder, 1, f"{NO_CACHE_OR_DRAFTS} --max-num-seqs 1")  # the other core is the clients'
    async with contender.start(store.logs / "server.log") as server, Client(contender.target(server.url)) as client:
        await contender.ready(server)
        targets = await _targets(client, lines[0]["text_input"])
        command = [program, "profile", "--model", folder.name, "--url", server.url, "--tokenizer", folder]
        command += ["--input-file", trace, "--artifact-dir", store.logs, "--request-count", REQUESTS]
        command += [
            "--endpoint-type",
            "chat",
            "--streaming",
            "--use-server-token-count",
            "--custom-dataset-type",
            "mooncake_trace",
        ]
        command += ["--goodput", " ".join(f"{name}:{limit}" for name, limit in targets.items())]
        command += ["--concurrency", "1", "--ui-type", "none", "--no-server-metrics", "--no-gpu-telemetry"]
        async with running(list(map(str, command)), store.logs / "aiperf.log") as theirs:
            while not (await counters(client)).get("vllm:generation_tokens_total") and theirs.status is None:
                await asyncio.sleep(0.1)
            ours = await run_arm(
                Arm(name="leyden", url=server.url), store, [Trace(file=trace, run_id=False, warmup=0, targets=targets)]
            )
            if await theirs.ended():
                sys.exit(theirs.cause())
    return summary(*ours.cells), json.loads((store.logs / "profile_export_aiperf.json").read_text())


def aiperf(materials: Materials, threads: int) -> bool:
    ours, theirs = run(_side_by_side(materials))
    rows = {f"{name}, p50": (ours[name]["p50"], theirs[other]["p50"]) for name, other in _AIPERFS.items()}
    rows["output_tps"] = ours["output_tps"], theirs["output_token_throughput"]["avg"]
    rows["goodput"] = ours["goodput"], theirs["goodput"]["avg"]
    rows["good requests"] = ours["good_share"] * REQUESTS, theirs["good_request_count"]["avg"]
    print("\n| Figure | The lab | AIPerf | Gap |\n|---|---|---|---|")
    for name, (mine, other) in rows.items():
        print(f"| {name} | {mine:.2f} | {other:.2f} | {mine / other - 1:+.1%} |")
    widest = max(abs(mine / other - 1) for mine, other in rows.values())
    return target(f"every gap is within {MOST_GAP:.0%}", widest <= MOST_GAP)
